import json
import os
import shutil
import subprocess
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors import safe_open

from tensorkiln import Cache
from tensorkiln.vision import decoding
from tensorkiln.vision.ming import block, encoder, file_encoder
from tensorkiln.vision.ming.demo import write_demo
from tensorkiln.vision.ming.encoder import MingImageEncoder
from tensorkiln.vision.ming.media import Media
from tests.vision.helpers import (
    CLIPS,
    EXPECTED,
    IMAGES,
    MEDIA_FILES,
    MODEL,
    cut,
    edited_model,
    noise,
)
from tests.vision.image_samples import JPEG, animated, inserted

EXACT = ("--store-dtype", "float32", "--compute-dtype", "float32", "--video-min-pixels", 4096)


@pytest.fixture
def media(tmp_path):
    return shutil.copytree(MEDIA_FILES, tmp_path / "media")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def embed(cli, media, out):
    def run(*flags, model=MODEL, paths=(media,), status=0, exact=EXACT):
        common = ("--model", model, "--media", *paths, "--out", out, "--json")
        return cli("embed-media", *common, *exact, *flags, status=status)

    return run


def counts(outcome, *names):
    return tuple(outcome.json[name] for name in names)


def error_of(tensor, name):
    return (tensor.float() - EXPECTED[f"{name}/embeds"]).abs().max()


def assert_matches_the_original(out):
    cache = Cache(out)
    for name in IMAGES + CLIPS:
        assert error_of(cache.get(name), name) < 1e-5


def draw(path, seed, size=(64, 96)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(*size, seed)).save(path)
    return path


def before_each(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def wrapper(*arguments, **options):
        action(*arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapper)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("budget", [(), ("--patch-budget", 1), ("--patch-budget", 60)])
def test_files_match_the_original_however_they_are_packed(embed, out, budget, device):
    assert counts(embed(*budget, "--device", device), "items", "encoded", "tokens") == (5, 5, 50)
    assert_matches_the_original(out)
    cache = Cache(out)
    assert sorted(cache) == sorted(IMAGES + CLIPS)
    for name in cache:
        info = cache.info(name)
        assert info["kind"] == ("image" if name in IMAGES else "video")
        assert [info["grid_thw"]] == EXPECTED[f"{name}/grid_thw"].tolist()
        assert info["tokens"] == len(cache.get(name))


@pytest.fixture
def three_lanes():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("three_lanes")
def test_passes_side_by_side_match_the_original(embed, out, monkeypatch):
    lanes, together = set(), threading.Barrier(3)

    def meet(*_):
        if threading.get_ident() not in lanes:
            lanes.add(threading.get_ident())
            together.wait(60)

    before_each(monkeypatch, MingImageEncoder, "forward", meet)
    embed("--patch-budget", 1, "--device", "cpu")
    assert len(lanes) == 3
    assert_matches_the_original(out)


def test_the_models_default_video_size_matches_the_original(embed, media, out):
    embed(paths=[media / "clip.mkv"], exact=EXACT[:4])
    assert error_of(Cache(out).get("clip.mkv"), "clip.mkv/ming_defaults") < 3e-4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float16"])
def test_bfloat16_is_stored_where_existing_trainers_look(embed, out, dtype, device):
    embed("--compute-dtype", dtype, "--device", device, exact=())
    with safe_open(out / json.loads((out / "index.json").read_text())["large.png"], "pt") as shard:
        tensor = shard.get_tensor("large.png")
    assert tensor.dtype == torch.bfloat16
    assert torch.cosine_similarity(tensor.float(), EXPECTED["large.png/embeds"]).min() > 0.998


def test_freshness_is_by_content(embed, media, out):
    assert counts(embed("--dry-run"), "encoded", "tokens") == (5, 50)
    assert not out.exists()
    embed()
    (media / "small.png").rename(media / "renamed.PNG")
    shutil.copy(media / "clip.mkv", media / "again.mkv")
    (media / "large.png").touch()
    assert counts(embed("--prune"), "added", "removed", "encoded") == (2, 1, 0)
    assert error_of(Cache(out).get("renamed.PNG"), "small.png") < 1e-5

    before = draw(media / "edited.bmp", 0).stat()
    embed()
    old = Cache(out).get("edited.bmp")
    os.utime(draw(media / "edited.bmp", 1), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert counts(embed(), "added", "changed", "encoded") == (0, 1, 1)
    assert not torch.allclose(Cache(out).get("edited.bmp"), old, atol=1e-3)


@pytest.mark.parametrize(
    ("flag", "value", "name", "grid"),
    [
        ("--max-pixels", 4096, "large.png", [1, 4, 2]),
        ("--min-pixels", 16_384, "small.png", [1, 8, 10]),
        ("--video-max-pixels", 4096, "clip.mkv", [2, 2, 4]),
        ("--fps", 5, "clip.mkv", [5, 4, 6]),
        ("--max-frames", 1, "clip.mkv", [1, 4, 6]),
    ],
)
def test_another_setting_needs_a_rebuild(embed, out, flag, value, name, grid):
    embed()
    assert flag[2:].replace("-", "_") in embed(flag, value, status=2).err
    assert embed(flag, value, "--rebuild").json["encoded"] == 5
    assert Cache(out).info(name)["grid_thw"] == grid


def test_another_store_dtype_needs_a_rebuild(embed):
    embed()
    assert "store_dtype: was 'float32'" in embed(exact=EXACT[2:], status=2).err


def test_only_the_vision_weights_count(embed, tmp_path):
    embed()
    model = edited_model(tmp_path / "m", lambda weights: weights["model.lm_head.weight"].add_(1))
    assert embed(model=model).json["encoded"] == 0
    edited_model(model, lambda weights: weights["linear_proj.0.bias"].add_(1))
    assert "weights" in embed(model=model, status=2).err


def test_stray_files_are_ignored_and_ids_are_relative_paths(embed, media, out):
    draw(media / "Trip 1" / "é %d:x.JPG", 0)
    shutil.copy(media / "clip.mkv", media / "Trip 1" / "a:%d.MKV")
    for name in (".DS_Store", "._large.png", "large.txt", "metadata.jsonl", "Thumbs.db"):
        (media / name).write_text("stray")
    embed()
    assert set(Cache(out)) == {*IMAGES, *CLIPS, "Trip 1/é %d:x.JPG", "Trip 1/a:%d.MKV"}


@pytest.mark.parametrize("name", ["list.jsonl", "list.csv", "list.parquet"])
def test_a_table_gives_ids_and_is_watched_through(embed, media, out, name):
    rows = [{"id": "007", "image": "media/small.png"}, {"id": "b", "video": f"{media}/clip.mkv"}]
    table = media.parent / name
    if name.endswith("jsonl"):
        table.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif name.endswith("csv"):
        table.write_text(f"\ufeffID;Image;Video\r\n007; media/small.png; \r\nb;;{media}/clip.mkv")
    else:
        pq.write_table(pa.Table.from_pylist([{"video": None} | row for row in rows]), table)
    embed(paths=[table])
    assert error_of(Cache(out).get("007"), "small.png") < 1e-5
    assert error_of(Cache(out).get("b"), "clip.mkv") < 1e-5
    shutil.copy(media / "large.png", media / "small.png")
    assert embed(paths=[table]).json["changed"] == 1
    assert error_of(Cache(out).get("007"), "large.png") < 1e-5


def test_bad_rows_are_named_by_line(embed, media, out):
    table = media / "list.csv"
    table.write_text("id,image,video\na,small.png,\nb,,\nc,small.png,clip.mkv\nd,gs://b/d.png,\n")
    error = embed(paths=[table], status=2).err
    assert all(f"line {line}" in error for line in (3, 4, 5))
    assert embed("--on-error", "skip", paths=[table]).json["skipped"] == 3
    assert list(Cache(out)) == ["a"]


def test_one_id_for_two_files_is_refused(embed, media, tmp_path):
    other = draw(tmp_path / "other" / "small.png", 0)
    error = embed(paths=[media, other], status=2).err
    assert str(other) in error
    assert str(media / "small.png") in error
    assert embed(paths=[media, media / "small.png"]).json["items"] == 5


def test_bad_files_are_all_listed_and_the_good_work_is_kept(embed, media, out):
    cut(draw(media / "cut.jpg", 0))
    cut(shutil.copy(media / "clip.mkv", media / "cut.mkv"), 0.4)
    draw(media / "strip.png", 0, (1, 300))
    (media / "empty.webp").touch()
    (media / "pointer.mp4").write_text("version https://git-lfs.github.com/spec/v1\n")
    bad = ("cut.jpg", "cut.mkv", "strip.png", "empty.webp", "pointer.mp4")
    error = embed(status=2).json["error"]
    assert all(name in error for name in bad)
    assert not (out / "index.json").exists()

    outcome = embed("--on-error", "skip")
    assert counts(outcome, "items", "encoded", "skipped") == (5, 0, 5)
    assert all(name in outcome.err for name in bad)
    assert_matches_the_original(out)
    draw(media / "cut.jpg", 0)
    assert counts(embed("--on-error", "skip"), "items", "encoded", "skipped") == (6, 1, 4)


def test_a_listed_file_that_vanishes_keeps_its_tensor_until_pruned(embed, media, out):
    table = media / "list.csv"
    table.write_text("id,image\na,small.png\nb,large.png\n")
    embed(paths=[table])
    (media / "large.png").unlink()
    assert "No such file" in embed("--on-error", "skip", paths=[table]).err
    assert list(Cache(out)) == ["a", "b"]
    embed("--on-error", "skip", "--prune", paths=[table])
    assert list(Cache(out)) == ["a"]


def test_a_name_that_is_not_text_is_refused(embed, media):
    shutil.copy(media / "small.png", os.fsencode(media) + b"/caf\xe9.png")
    assert "Rename" in embed(status=2).err


# Two files, since the one that is sampled is decoded twice.
@pytest.mark.parametrize("name", ["small.png", "large.png"])
def test_a_file_replaced_during_the_run_is_not_stored_under_its_old_key(
    embed, media, out, monkeypatch, name
):
    def replace(_, path, *__):
        if path.name == name:
            draw(path, 0)

    with monkeypatch.context() as patch:
        before_each(patch, Media, "decode", replace)
        assert f"{name} has changed" in embed("--on-error", "skip", status=1).err
    shutil.copy(MEDIA_FILES / name, media)
    embed()
    assert_matches_the_original(out)


def test_weights_replaced_after_planning_are_refused(embed, tmp_path, monkeypatch):
    def retrain(*_):
        edited_model(tmp_path / "m", lambda weights: weights["linear_proj.0.bias"].add_(1))

    before_each(monkeypatch, MingImageEncoder, "__init__", retrain)
    assert "has changed" in embed(model=edited_model(tmp_path / "m", len), status=1).err


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_check_catches_items_that_attend_to_each_other(embed, out, monkeypatch, dtype):
    def leak(_, workspace, *__):
        workspace.runs, workspace.bounds = [(1, len(workspace.qkv))], None

    monkeypatch.setattr(file_encoder, "pack", lambda pictures, _: (list(one) for one in [pictures]))

    before_each(monkeypatch, block.Block, "_attend", leak)
    assert "plain forward pass" in embed("--compute-dtype", dtype, exact=(), status=1).err
    assert not list(out.glob("*.safetensors"))


def test_the_check_does_not_share_the_fast_blocks_mistakes(embed, monkeypatch):
    before_each(monkeypatch, block.Block, "_attend", lambda _, space, *__: space.qkv.mul_(1.1))
    assert "plain forward pass" in embed(status=1).err


def test_the_check_shares_no_module_with_the_fast_pass(embed, monkeypatch):
    def swapped_channels(self, patches):
        return forward(self, patches.unflatten(1, (3, -1)).flip(1).flatten(1))

    forward = encoder._PatchEmbedding.forward
    monkeypatch.setattr(encoder._PatchEmbedding, "forward", swapped_channels)
    assert "plain forward pass" in embed(status=1).err


def test_a_wrong_extension_changes_nothing(embed, media, out):
    (media / "small.png").rename(media / "small.mp4")
    (media / "clip.mkv").rename(media / "clip.jpg")
    assert "warning" not in embed(paths=[media / "small.mp4", media / "clip.jpg"]).err
    for name, kind, original in (
        ("small.mp4", "image", "small.png"),
        ("clip.jpg", "video", "clip.mkv"),
    ):
        assert Cache(out).info(name)["kind"] == kind
        assert error_of(Cache(out).get(name), original) < 1e-5


@pytest.mark.parametrize(
    ("name", "idle"), [("small.png", {"--fps", "--max-frames"}), ("clip.mkv", {"--max-pixels"})]
)
def test_options_for_an_absent_kind_are_named(embed, media, name, idle):
    flags = ("--fps", 1, "--max-frames", 9, "--max-pixels", 9999, "--dry-run")
    error = embed(*flags, paths=[media / name], exact=()).err
    assert {flag for flag in flags if f"{flag} has no effect" in error} == idle
    assert "no effect" not in embed(*flags).err


def test_unused_frames_and_doubtful_bytes_are_named(embed, media):
    (media / "pages.tif").write_bytes(animated("TIFF"))
    (media / "spare.jpg").write_bytes(inserted(JPEG, -2, b"spare" * 40))
    outcome = embed()
    assert outcome.json["items"] == 7
    assert f"after the first ({media / 'pages.tif'})" in outcome.err
    assert "spare.jpg is used, but may be damaged" in outcome.err


def test_out_of_memory_halves_the_budget(embed, out, monkeypatch):
    def run_out(_, patches, grid):
        if len(patches) > limit:
            raise torch.OutOfMemoryError

    before_each(monkeypatch, MingImageEncoder, "forward", run_out)
    limit = 40
    assert "--max-pixels" in embed(status=1).err
    limit = 50
    assert "Out of memory" in embed().err
    assert_matches_the_original(out)


def test_decoding_runs_ahead_of_the_model_but_not_far(embed, tmp_path, monkeypatch):
    for seed in range(60):
        draw(tmp_path / "many" / f"{seed}.png", seed)
    decoded, ahead, enough = [], [], threading.Event()

    def count(*_):
        decoded.append(threading.current_thread())
        if len(decoded) == 3:
            enough.set()

    def first_pass(*_):
        assert enough.wait(60)
        ahead.append(len(decoded) - len(ahead))

    monkeypatch.setattr(decoding, "_MAX_THREADS", 2)
    before_each(monkeypatch, Media, "decode", count)
    before_each(monkeypatch, MingImageEncoder, "forward", first_pass)
    embed("--patch-budget", 24, paths=[tmp_path / "many"])
    assert max(ahead) <= 2 + 4 * torch.get_num_threads()
    assert threading.main_thread() not in decoded[:60]


def test_the_next_shards_first_files_are_decoded_meanwhile(embed, tmp_path, monkeypatch):
    for seed in range(40):
        draw(tmp_path / "many" / f"{seed}.png", seed)
    submitted, decoded, early = [], set(), []
    changed = threading.Condition()

    def count(_, path, *__):
        with changed:
            decoded.add(path)
            changed.notify_all()

    def end_of_first_shard(_, row, tensor):
        if not early:
            with changed:
                assert changed.wait_for(lambda: len(decoded) > 20, 60)
            early.append(len(submitted) - 20)

    monkeypatch.setattr(decoding, "_MAX_THREADS", 2)
    before_each(monkeypatch, decoding, "decode", lambda row, *_: submitted.append(row))
    before_each(monkeypatch, Media, "decode", count)
    before_each(monkeypatch, file_encoder.FileEncoder, "check", end_of_first_shard)
    result = embed("--patch-budget", 1, "--shard-size", 20, paths=[tmp_path / "many"]).json
    assert early[0] <= 3
    assert len(submitted) == 40 + result["checked"]


def test_ctrl_c_stops_the_next_shards_decoding(embed, monkeypatch):
    first, stops, begun, decode = [], [], threading.Event(), Media.decode

    def note_the_first(_, rows):
        if threading.current_thread() is threading.main_thread():
            first.append(rows[0].id)

    def endless_after_the_first(media, path, preprocessing, stop):
        if path.name in first:
            return decode(media, path, preprocessing, stop)
        stops.append(stop)
        begun.set()
        stop.wait(60)
        raise InterruptedError

    def interrupt(*_):
        assert begun.wait(60)
        raise KeyboardInterrupt

    before_each(monkeypatch, file_encoder.FileEncoder, "prepare", note_the_first)
    monkeypatch.setattr(Media, "decode", endless_after_the_first)
    monkeypatch.setattr(file_encoder.FileEncoder, "check", interrupt)
    embed("--shard-size", 1, status=130)
    assert [stop.is_set() for stop in stops] == [True]


def test_cache_commands_repair_a_flipped_bit(embed, cli, out):
    embed()
    (shard,) = out.glob("*.safetensors")
    data = bytearray(shard.read_bytes())
    data[-5] ^= 1
    shard.write_bytes(data)
    cli("cache", "verify", out, status=1)
    assert cli("cache", "repair", out, "--json", "--compute-dtype", "float32").json["encoded"] == 1
    cli("cache", "verify", out)
    assert_matches_the_original(out)


def test_the_demo_runs_and_planning_needs_no_torch(embed, tmp_path, out):
    write_demo(tmp_path)
    model, media = tmp_path / "models/random-ming", tmp_path / "media/shapes"
    shutil.move(tmp_path / "media/spinning.mp4", media)
    assert "Random weights" in (model / "README.md").read_text()
    script = (
        "import sys; from tensorkiln.cli.main import main; "
        "sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    flags = ["--model", model, "--media", media, "--out", out]
    command = [sys.executable, "-c", script, "embed-media", *flags]
    subprocess.run([*command, "--dry-run"], check=True)
    assert embed(model=model, paths=[media], exact=()).json["encoded"] == 5
    assert Cache(out).info("spinning.mp4")["frames_taken"] == 4
    subprocess.run(command, check=True)
