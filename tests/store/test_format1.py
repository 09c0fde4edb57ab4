"""Format 1 opens as it is, and migrates when a version is published on top of it."""

import json
import pickle
import shutil

import pytest
import torch
from PIL import Image

from tensorkiln import Cache, KilnError
from tensorkiln.core.files.records import read_record
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.versions import open_version
from tensorkiln.store.upkeep.revision import publish_revision, revision_plan
from tensorkiln.store.write.claims import build_with
from tests.store.format1 import MODEL, SAMPLES, copy_of
from tests.store.released_calls import answers
from tests.store.toy import contents, flip_bit, place_of
from tests.tiny import assert_holds

ANSWERS = json.loads((SAMPLES / "answers.json").read_text())
FINISHED = ["tagged", "pooled", "adopted", "media"]


def add_one(name, folder):
    if name == "media":
        Image.new("RGB", (64, 64), "white").save(folder / "pictures/white.png")
    else:
        with (folder / f"{name}.jsonl").open("a") as file:
            file.write('{"id": "later", "prompt": "a late lark"}\n')


def prompts_of(path):
    return {row["id"]: row["prompt"] for row in map(json.loads, path.read_text().splitlines())}


def shards(root):
    return {name: one for name, one in contents(root).items() if name.endswith(".safetensors")}


@pytest.mark.parametrize("name", [*FINISHED, "halfway", "rebuilding"])
def test_it_opens_as_it_is(name, cli, tmp_path):
    copy_of(name, tmp_path)
    root, before = tmp_path / name, contents(tmp_path / name)
    assert answers(Cache(root)) == ANSWERS[name]
    assert next(iter(Cache(root).tensors(ANSWERS[name]["ids"][2]))) in ("states", "embeds")
    for command in ("info", "verify", "ls"):
        cli("cache", command, root)
    cli("cache", "gc", root, "--dry-run")
    assert contents(root) == before


@pytest.mark.parametrize("name", FINISHED)
def test_the_first_change_migrates_it_and_loses_nothing(name, cli, tmp_path):
    command, root = copy_of(name, tmp_path), tmp_path / name
    reader, before, old = Cache(root), shards(root), ANSWERS[name]["version"]
    add_one(name, tmp_path)
    assert cli(*command, "--json", "--dry-run").json["encoded"] == 1
    done = cli(*command, "--json").json
    assert (done["encoded"], done["copied"], done["added"], done["changed"]) == (1, 0, 1, 0)
    assert before.items() < shards(root).items()
    assert json.loads((root / ".kiln/head.json").read_text())["format"] == 2
    assert not (root / ".kiln/plan.arrow").exists()
    assert all(torch.equal(reader[id], Cache(root)[id]) for id in reader)
    assert answers(Cache(root, old)) == ANSWERS[name]
    assert len(cli("cache", "diff", root, old, "--json").json["added"]) == 1

    kept = cli("cache", "gc", root, "--grace-hours", 0, "--json").json["kept_versions"]
    assert kept[old] == "being read"
    assert answers(reader) == ANSWERS[name]
    del reader
    assert old in cli("cache", "gc", root, "--grace-hours", 0, "--json").json["deleted_versions"]
    cli("cache", "verify", root)
    assert cli(*command, "--json").json["shards"] == 0
    # This is how a reader of format 1 reads the head.
    with pytest.raises(KilnError, match=r"format version 2.*Upgrade"):
        read_record(root / ".kiln/head.json")


@pytest.mark.parametrize("name", ["tagged", "pooled", "adopted"])
def test_a_run_that_changes_nothing_leaves_it_to_older_readers(name, cli, tmp_path):
    command, root = copy_of(name, tmp_path), tmp_path / name
    head = (root / ".kiln/head.json").read_bytes()
    for _ in range(2):
        done = cli(*command, "--json").json
        assert (done["shards"], done["version"]) == (0, ANSWERS[name]["version"])
    assert (root / ".kiln/head.json").read_bytes() == head


def test_tags_dead_rows_and_the_samplers_order_outlast_it(cli, tmp_path):
    command, root = copy_of("tagged", tmp_path), tmp_path / "tagged"
    prompts = tmp_path / "tagged.jsonl"
    original = prompts.read_text()
    prompts.write_text(original + '{"id": "p3", "prompt": "a fox!!!3"}\n')
    assert cli(*command, "--json").json["shards"] == 0  # it is still in its shard
    assert_holds(Cache(root), MODEL, prompts_of(prompts), max_length=80)
    prompts.write_text(original)
    assert cli(*command, "--json").json["version"] == ANSWERS["tagged"]["version"]

    # The same rows, now from segments.
    add_one("tagged", tmp_path)
    cli(*command)
    (root / f".kiln/catalogue-{ANSWERS['tagged']['version']}.arrow").unlink()
    prompts.write_text(original)
    cli(*command)
    assert answers(Cache(root)) == ANSWERS["tagged"]
    cli("cache", "gc", root, "--grace-hours", 0)
    assert answers(Cache(root, "first")) == ANSWERS["first"]


@pytest.mark.parametrize(("name", "left"), [("halfway", 5), ("rebuilding", 8)])
def test_a_run_that_it_left_halfway_goes_on(name, left, cli, tmp_path):
    command, root = copy_of(name, tmp_path), tmp_path / name
    assert cli("cache", "info", root, "--json").json["pending_units"] >= 2
    assert cli("cache", "gc", root, "--grace-hours", 0, "--json").json["deleted_shards"] == []
    assert cli(*command, "--json").json["encoded"] == left
    assert_holds(Cache(root), MODEL, prompts_of(tmp_path / f"{name}.jsonl"), max_length=80)


@pytest.mark.parametrize(("name", "unfinished"), [("halfway", True), ("tagged", False)])
def test_a_repack_migrates_it_and_still_knows_its_last_run(name, unfinished, cli, tmp_path):
    command, root = copy_of(name, tmp_path), tmp_path / name
    folder = Folder(root)
    current = open_version(folder, folder.current())
    moved = revision_plan(folder, current, current.files)
    build_with(folder, moved, None, "rows")
    publish_revision(folder, moved)
    assert json.loads((root / ".kiln/head.json").read_text())["format"] == 2
    assert bool(cli("cache", "info", root, "--json").json["pending_units"]) == unfinished
    cli("cache", "gc", root, "--grace-hours", 0)
    assert cli(*command, "--json").json["encoded"] == 5 * unfinished


@pytest.mark.parametrize(
    "lost", [["catalogue-*"], ["head.json"], ["catalogue-*", "../index.json"]], ids=" ".join
)
def test_its_lost_records_come_back_with_nothing_encoded(lost, cli, tmp_path):
    copy_of("adopted", tmp_path)
    root = tmp_path / "adopted"
    for path in (path for pattern in lost for path in list((root / ".kiln").glob(pattern))):
        path.unlink()
    assert cli("cache", "repair", root, "--json").json["encoded"] == 0
    assert answers(Cache(root, verify=True))["tensors"] == ANSWERS["adopted"]["tensors"]
    cli("cache", "verify", root)


def test_a_flipped_tensor_in_it_is_found_and_made_again(cli, tmp_path):
    command, root = copy_of("tagged", tmp_path), tmp_path / "tagged"
    flip_bit(*place_of(root, "new"))
    with pytest.raises(KilnError, match="checksum"):
        Cache(root).get("new")
    cli("cache", "verify", root, status=1)
    assert cli(*command, "--json").json["encoded"] == 1
    assert_holds(Cache(root), MODEL, prompts_of(tmp_path / "tagged.jsonl"), max_length=80)


def test_a_pickle_of_the_first_release_loads(tmp_path):
    root = shutil.copytree(SAMPLES / "tagged", tmp_path / "cache")
    today = pickle.dumps(Cache(root), protocol=0)
    then = today.replace(b"tensorkiln.store.read.cache", b"tensorkiln.store.reader")
    assert then != today
    assert answers(pickle.loads(then)) == ANSWERS["tagged"]
