import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tensorkiln import Cache, KilnError, TrainingSet
from tensorkiln.store.format.folder import Folder
from tensorkiln.training import prepare as preparing
from tensorkiln.training import publish
from tests.prompts.conftest import write
from tests.sources.test_datasets import png, tar_bytes, write_parquet
from tests.training.conftest import add


def captions(path="set", version=None):
    samples = TrainingSet(path, version)
    return {id: samples.info(id)["captions"] for id in samples}


def encoded(run):
    return {name: counts["encoded"] for name, counts in run.json["caches"].items()}


def test_only_what_changed_is_encoded_and_an_open_set_stays(prepare, cli):
    add("a.png", "a fox"), add("sub/b.v2.jpg", "an owl", 1)
    assert prepare("--dry-run").json["encoded"] == 5
    assert not Path("set").exists()
    assert encoded(prepare()) == {"latents": 2, "sd-clip": 3}
    assert prepare().json["encoded"] == 0
    first = TrainingSet("set")
    before = first["a"]
    cli("cache", "tag", "set", "one")

    write("photos/a.txt", "a red fox")
    assert encoded(prepare()) == {"latents": 0, "sd-clip": 1}
    second = TrainingSet("set").version
    add("a.png", "a red fox", 5), add("c.png", "a hen", 2)
    shutil.rmtree("photos/sub")
    assert encoded(prepare()) == {"latents": 2, "sd-clip": 1}
    diff = cli("cache", "diff", "set", "one", "--json").json
    assert (diff["added"], diff["changed"], diff["removed"]) == (["c"], ["a"], ["sub/b.v2"])
    assert cli("cache", "ls", "set", "c", "--json").json["rows"][0]["shape"] == [4, 8, 8]

    for cache in ("latents", "sd-clip"):
        cli("cache", "gc", f"set/caches/{cache}", "--grace-hours", 0)
    assert captions(version=second)["a"] == ["a red fox"]
    assert cli("cache", "gc", "set", "--grace-hours", 0, "--json").json["deleted_versions"] == [
        second
    ]
    torch.testing.assert_close(pickle.loads(pickle.dumps(first))["a"], before)
    assert captions(version="one") == {"a": ["a fox"], "sub/b.v2": ["an owl"]}
    del first
    cli("cache", "tag", "set", "one", "--delete")
    assert cli("cache", "gc", "set", "--grace-hours", 0, "--json").json["deleted_shards"]
    assert "2 samples" in cli("cache", "info", "set").out
    cli("cache", "verify", "set")


def test_a_set_moves_as_a_folder_and_is_repaired(prepare, cli):
    add("a.png", "a fox")
    prepare()
    before = TrainingSet("set")["a"]
    Path("set").rename("moved")
    torch.testing.assert_close(TrainingSet("moved")["a"], before)
    assert prepare("--out", "moved").json["encoded"] == 0

    [shard] = Path("moved/caches/latents").glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1024] + bytes(1024))
    next(Path("moved/.kiln/segments").iterdir()).unlink()
    with pytest.raises(KilnError, match="fails its checksum"):
        list(TrainingSet("moved").loader(1, num_workers=1))
    assert "catalogue_intact: FAILED" in cli("cache", "verify", "moved", status=1).err
    assert cli("cache", "repair", "moved", "--json").json["encoded"] == 1
    cli("cache", "verify", "moved")
    torch.testing.assert_close(TrainingSet("moved")["a"], before)

    shutil.rmtree("moved/caches/sd-clip")
    assert "which is not there" in cli("cache", "repair", "moved", status=1).err
    with pytest.raises(KilnError, match="sd-clip, which is not there"):
        TrainingSet("moved")
    shutil.rmtree("moved/.kiln")
    assert encoded(prepare("--out", "moved")) == {"latents": 0, "sd-clip": 2}


def test_a_pin_that_was_moved_gives_no_other_captions(prepare):
    add("a.png", "a fox")
    first = prepare().json["version"]
    write("photos/a.txt", "a hen")
    prepare()
    cache = Folder(Path("set/caches/sd-clip"))
    with publish.editing_tags(cache) as tags:
        tags.update(dict.fromkeys(tags, cache.current()))
    assert captions(version=first) == {"a": ["a fox"]}


def test_sets_share_caches(prepare, cli):
    add("a.png", "a fox")
    shutil.copytree("photos", "others")
    write("others/a.txt", "a vixen")
    prepare("--caches", "shared")
    other = "--caches", "shared", "--out", "two", "--data", "others"
    assert encoded(prepare(*other)) == {"latents": 0, "sd-clip": 1}
    assert encoded(prepare(*other[:3], "big", "--resolution", 128)) == {"latents": 1, "sd-clip": 0}
    assert "--rebuild" in prepare(*other[:3], "big", "--resolution", 96, status=2).err
    cli("cache", "gc", "two", "--grace-hours", 0)
    Path("deep").mkdir(), Path("set").rename("deep/set")
    assert (captions("deep/set"), captions("two")) == ({"a": ["a fox"]}, {"a": ["a vixen"]})
    assert TrainingSet("deep/set")["a"]["latents"].shape == (4, 8, 8)


def test_what_does_not_match_stops_the_run_before_any_encoding(prepare):
    add("a.png", "a fox"), add("bare.png"), add("twin.png", "twins", 1), add("twin.jpg", seed=2)
    write("photos/lost.txt", "no picture")
    said = prepare(status=2).err
    for part in ("bare.png", "'lost' in photos/lost.txt", "twin.jpg and ", "--on-error skip"):
        assert part in said
    assert not list(Path("set").rglob("*.safetensors"))
    assert "raise --max-skipped" in prepare("--on-error", "skip", "--max-skipped", 2, status=2).err
    assert prepare("--on-error", "skip").json["skipped"] == 3
    assert captions() == {"a": ["a fox"]}
    Path("photos/lost.txt").unlink()
    prepare("--default-caption", "a photo", "--keep-extensions")
    twins = {"twin.jpg": ["twins"], "twin.png": ["twins"]}
    assert captions() == {"a": ["a fox"], "bare": ["a photo"], **twins}
    prepare("--default-caption", "", "--keep-extensions")
    assert captions()["bare"] == [""]


def test_a_loop_that_counts_its_steps_gets_every_epoch(prepare):
    add("a.png", "a fox"), add("b.png", "an owl", 1)
    prepare()
    loader = TrainingSet("set").loader(1)
    for epoch in range(3):
        assert len(list(zip(range(len(loader)), loader, strict=False))) == 2
        assert loader.epoch == epoch


def test_pictures_alone(prepare):
    add("a.png")
    assert "--default-caption" in prepare(status=2).err
    prepare("--default-caption", "a photo of sks")
    assert captions() == {"a": ["a photo of sks"]}


def rows(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


COCO = {"images": [{"id": 5, "file_name": "a.png"}]}
COCO["annotations"] = [{"id": n, "image_id": 5, "caption": text} for n, text in enumerate("xy")]
LISTED = rows(*({"file_name": "a.png", "text": text} for text in "xy"))
FORMS = {
    "lines": (
        {"d/a.png.jpg": png(0), "d/a.png.txt": "x\r\n\ny\n"},
        ["d", "--caption-lines"],
        "a.png",
    ),
    "glob": (
        {"d/a.png": png(0), "d/a.txt": "x\ny", "d/b.txt": "z"},
        ["d/*.png", "--caption-lines"],
        "a",
    ),
    "image folder": (
        {"d/t/a.png": png(0), "d/t/metadata.jsonl": LISTED, "d/c.json": "{}"},
        ["d"],
        "t/a",
    ),
    "its metadata": ({"d/a.png": png(0), "d/metadata.jsonl": LISTED}, ["d/metadata.jsonl"], "a"),
    "table": (
        {"a.png": png(0), "t.csv": "id,image,p,q\n7,a.png,x,y"},
        ["t.csv", "--prompt-column", "p", "q"],
        "7",
    ),
    "coco": ({"a.png": png(0), "c.json": json.dumps(COCO)}, ["c.json"], "a"),
    "kohya": ({"a.png": png(0), "m.json": '{"a": {"caption": ["x", "y"]}}'}, ["m.json"], "a"),
    "tar": (
        {"d/0.tar": tar_bytes({"k.png": png(0), "k.json": b'{"caption": ["x", "y"]}'})},
        ["d"],
        "k",
    ),
    "tar beside strays": (
        {"d/0.tar": tar_bytes({"k.png": png(0), "k.txt": b"x\ny"}), "d/sizes.json": '{"0.tar": 1}'}
        | {"d/LICENSE.txt": "CC0"},
        ["d", "--caption-lines"],
        "k",
    ),
    "img2dataset's files": (
        {"d/0/k.png": png(0), "d/0/k.txt": "x\ny", "d/0/k.json": "{}", "d/0_stats.json": "{}"}
        | {"d/0.parquet": b"PAR1", "d/README.txt": "Foxes"},
        ["d", "--caption-lines"],
        "0/k",
    ),
    "expanded by the shell": (
        {"d/a.png": png(0), "d/a.txt": "x\ny"},
        ["d/a.png", "d/a.txt", "--caption-lines"],
        "a",
    ),
    "captions apart": ({"d/a.png": png(0), "e/a.txt": "x\ny"}, ["d", "e", "--caption-lines"], "a"),
    "an old encoding": (
        {"狐.png": png(0), "t.csv": "image,text\n狐.png,x\n狐.png,y".encode("shift_jis")},
        ["t.csv", "--encoding", "shift_jis"],
        "狐",
    ),
    "parquet": ({}, ["d"], "train/0"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_dataset(prepare, form):
    files, flags, id = FORMS[form]
    for name, content in files.items():
        write(name, content)
    if form == "parquet":
        write_parquet("d/train.parquet", image=[{"bytes": png(0)}], text=[["x", "y"]])
    assert "metadata.jsonl" not in prepare("--data", *flags).err
    assert captions() == {id: ["x", "y"]}


UNCAPTIONED = {
    "0.tar": tar_bytes({"a.png": png(0)}),
    "metadata.csv": "file_name,label\na.png,3\n",
    "metadata.jsonl": rows({"file_name": "a.png", "text": None}),
    "t.csv": "image,text\na.png,\n",
}


@pytest.mark.parametrize("name", UNCAPTIONED)
def test_the_default_caption_reaches_tables_and_archives(prepare, name):
    write("a.png", png(0)), write(name, UNCAPTIONED[name])
    assert prepare("--data", name, "--default-caption", "sks").json["skipped"] == 0
    assert captions() == {"a": ["sks"]}


def test_doubtful_captions_are_named(prepare):
    add("a/1.png"), add("b/2.png", "an owl", 1), write("photos/b/1.txt", "another picture's")
    said = prepare("--data", "photos/a", "photos/b", status=2).err
    assert "a/1.png" in said
    assert "'1' in photos/b/1.txt" in said
    write("photos/b/metadata.csv", f"file_name,text\n{Path('photos/b/2.png').absolute()},a hen")
    assert "in photos/b/metadata.csv and photos/b/2.txt" in prepare(status=2).err
    shutil.rmtree("photos")
    add("img/5_fox/a.png", "")
    said = prepare().err
    assert "The caption is empty for " in said
    assert "No repeats are taken from " in said


def test_a_blank_cell_beside_a_caption_is_none(prepare):
    write("a.png", png(0)), write("t.csv", "image,p,q\na.png,,a fox\n")
    prepare("--data", "t.csv", "--prompt-column", "p", "q")
    assert captions() == {"a": ["a fox"]}
    assert "--conversations" not in prepare("--data", "t.csv", status=2).err


def test_names_that_only_look_alike(prepare):
    add("e\u0301.png"), write("photos/metadata.csv", "file_name,text\n\xe9.png,a fox\n")
    assert "separate accents" in prepare(status=2).err


def test_removals_are_counted_and_limited(prepare):
    for seed in range(3):
        add(f"{seed % 2}/{seed}.png", "a fox", seed)
    prepare()
    shutil.rmtree("photos/0")
    assert "photos/0: 2 ids" in prepare("--max-removed", 1, status=2).err
    assert len(captions()) == 3
    assert prepare().json["removed"] == 2


def test_a_cache_of_ones_own_is_not_taken_over(prepare, cli, whole):
    add("a.png", "a fox")
    cli("embed", "--model", whole("sd")[1], "--prompts", "photos", "--out", "mine/sd-clip")
    assert "a cache that no set made" in prepare("--caches", "mine", status=2).err


def test_kohyas_repeats(prepare):
    add("3_red fox/a.png"), add("01_hens/b.png", "a hen", 1)
    assert "3_red fox 3 times" in prepare().err
    [batch] = TrainingSet("set").loader(8)
    assert sorted(batch["captions"]) == ["a hen", "red fox", "red fox", "red fox"]
    assert len({float(latent.float().sum()) for latent in batch["latents"]}) == 4
    assert prepare("--no-repeats").json["encoded"] == 0
    assert TrainingSet("set").info("3_red fox/a")["repeats"] == 1


def test_a_new_picture_never_gets_the_caption_of_a_file_that_is_skipped(prepare):
    add("a.png"), add("b.png", "an owl", 1)
    write("photos/metadata.csv", "file_name,text\na.png,a fox\n")
    prepare()
    add("a.png", seed=7), write("photos/metadata.csv", 'file_name,text\na.png,"a he')
    prepare(status=2)
    assert captions()["a"] == ["a fox"]
    prepare("--on-error", "skip")
    assert captions() == {"b": ["an owl"]}


def test_sources_that_change_between_two_caches_publish_nothing(prepare, monkeypatch):
    add("a.png", "a fox")
    version, build = prepare().json["version"], preparing._build

    def swap_after_the_latents(work, part):
        counts = build(work, part)
        if part.name == "latents":
            add("a.png", "a hen", 2)
        return counts

    write("photos/a.txt", "a red fox")
    with monkeypatch.context() as patch:
        patch.setattr(preparing, "_build", swap_after_the_latents)
        assert "changed while the set was being made" in prepare(status=1).err
    assert TrainingSet("set").version == version
    assert encoded(prepare()) == {"latents": 1, "sd-clip": 0}


@pytest.mark.parametrize("step", ["write_manifest", "editing_tags", "commit"])
def test_a_stop_in_publishing_leaves_the_old_version(prepare, cli, monkeypatch, step):
    add("a.png", "a fox")
    prepare()
    add("a.png", "a hen", 1)

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(publish, step, stop)
        prepare(status=130)
    cli("cache", "gc", "set", "--grace-hours", 0)
    assert captions() == {"a": ["a fox"]}
    assert prepare().json["encoded"] == 0
    assert captions() == {"a": ["a hen"]}


def test_a_set_and_a_cache_are_told_apart(prepare, cli, whole):
    add("a.png", "a fox")
    assert "holds other files" in prepare("--out", "photos", status=2).err
    prepare()
    with pytest.raises(KilnError, match="Open it with TrainingSet"):
        Cache("set")
    with pytest.raises(KilnError, match="is a cache of latents"):
        TrainingSet("set/caches/latents")
    with pytest.raises(KilnError, match="holds no training set"):
        TrainingSet("photos")
    flags = "--model", whole("sd")[1], "--prompts", "photos", "--out", "set"
    assert "is a cache of samples" in cli("embed", *flags, status=2).err


def test_reading_and_an_idle_run_import_little(prepare, whole):
    add("a.png", "a fox")
    prepare()
    flags = [
        "prepare",
        f"--pipeline={whole('sd')[1]}",
        "--data=photos",
        "--out=set",
        "--resolution=64",
    ]
    idle = f"from tensorkiln.cli.main import main; assert not main({flags})"
    read = "from tensorkiln import TrainingSet; list(TrainingSet('set').loader(1))"
    for code, heavy in ((idle, "torch"), (read, "pydantic PIL dagster cyclopts pandas")):
        code += f"; import sys; assert not {{'transformers', *{heavy.split()}}} & set(sys.modules)"
        subprocess.run([sys.executable, "-c", code], check=True)
