"""What a run does to a cache, event by event."""

import json
import os
import shutil
import stat
import subprocess
import sys
import time

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tensorkiln import Cache, KilnError
from tensorkiln.core import progress
from tensorkiln.text import encoder
from tests.store.toy import Toy, tensor_of
from tests.tiny import PROMPTS, assert_holds, write_prompts


def counts(run, *names):
    return tuple(run.json[name] for name in names or ("added", "changed", "removed", "encoded"))


def shards(tmp_path):
    return {path.name: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*.safetensors")}


def test_existing_trainers_read_it_through_the_index(embed, tmp_path):
    run = embed(PROMPTS, "--shard-size", 3)
    assert counts(run, "prompts", "added", "encoded", "shards") == (7, 7, 7, 3)
    cache = Cache(tmp_path / "cache")
    index = json.loads((tmp_path / "cache/index.json").read_text())
    assert set(index) == {"", *PROMPTS}
    for id, name in index.items():
        with safe_open(tmp_path / "cache" / name, "pt") as shard:
            assert torch.equal(shard.get_tensor(id), cache.get(id))
    assert run.json["tokens"] == sum(len(cache.get(id)) for id in cache)


def test_an_edit_encodes_only_itself_and_undoing_it_is_free(embed, tiny_model, tmp_path):
    first, before = embed(PROMPTS, "--shard-size", 3).json["version"], shards(tmp_path)
    edited = PROMPTS | {"hen": "a brown hen", "new": "a newt"}
    assert counts(embed(edited)) == (1, 1, 0, 2)
    assert before.items() < shards(tmp_path).items()
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), edited)
    undone = embed(PROMPTS, "--prune")
    assert counts(undone, "changed", "removed", "shards", "version") == (1, 1, 0, first)


def test_a_text_is_encoded_once_whatever_its_ids(embed, tiny_model, tmp_path):
    repeats = {f"copy-{n}": "a fox" for n in range(7)} | {"blank": ""}
    assert counts(embed(repeats, "--shard-size", 2), "prompts", "encoded") == (9, 2)
    assert counts(embed({"later": "a fox"}), "prompts", "encoded", "copied") == (10, 0, 1)
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), repeats | {"later": "a fox"})


def test_absent_ids_stay_unless_pruned(embed, tiny_model, tmp_path):
    embed(PROMPTS)
    assert counts(embed({"fox": PROMPTS["fox"]})) == (0, 0, 0, 0)
    assert len(Cache(tmp_path / "cache")) == 7
    assert "prompts.jsonl: 5 ids" in embed(None, "--prune", "--max-removed", 4, status=2).err
    assert counts(embed(None, "--prune")) == (0, 0, 5, 0)
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), {"fox": PROMPTS["fox"]})


def test_another_model_or_recipe_needs_a_rebuild(embed, tiny_model, tmp_path):
    embed(PROMPTS)
    old = Cache(tmp_path / "cache")
    assert "max_length: was 4096, is now 99" in embed(None, "--max-length", 99, status=2).err
    other = tiny_model(seed=1)
    refusal = embed({"new": "a newt"}, model=other, status=2).err
    assert "weights: was" in refusal
    assert "tokenizer" not in refusal
    assert counts(embed(None, "--rebuild", model=other)) == (1, 7, 0, 8)
    assert_holds(Cache(tmp_path / "cache"), other, PROMPTS | {"new": "a newt"})
    assert_holds(old, tiny_model(), PROMPTS)
    assert_holds(Cache(tmp_path / "cache", old.version), tiny_model(), PROMPTS)


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("chat_template.jinja", b"brief", b"exact", "tokenizer"),
        ("config.json", b"1e-06", b"1e-02", "config"),
        ("model.safetensors", b"\x00\x00\x80\x3f", b"\x00\x00\x00\x3f", "weights"),
    ],
)
def test_a_model_changed_in_place_is_noticed(embed, tiny_model, tmp_path, file, old, new, named):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    embed(PROMPTS, model=model)
    path, before = model / file, (model / file).stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert f"{named}: was" in embed(None, model=model, status=2).err


def test_moving_or_touching_things_encodes_nothing(embed, cli, tiny_model, tmp_path):
    version = embed(PROMPTS).json["version"]
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    moved = shutil.copytree(tmp_path / "cache", tmp_path / "moved")
    prompts = write_prompts(tmp_path / "other.jsonl", dict(reversed(PROMPTS.items())))
    run = cli("embed", "--model", model, "--prompts", prompts, "--out", moved, "--json")
    assert counts(run, "encoded", "shards", "version") == (0, 0, version)


def test_a_dry_run_forecasts_the_counts_and_touches_nothing(embed, tmp_path, monkeypatch):
    names = ("prompts", "added", "changed", "removed", "encoded", "tokens", "shards", "truncated")
    flags = ("--shard-size", 2, "--max-length", 70, "--prune")
    for prompts in (PROMPTS, {"fox": "a fox", "hen": PROMPTS["hen"], "twin": "a fox"}):
        before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/**/*")}
        with monkeypatch.context() as patch:
            patch.setattr(encoder.TextEncoder, "__init__", None)
            dry = embed(prompts, "--dry-run", *flags)
        assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/**/*")} == before
        earlier = set(tmp_path.glob("cache/*.safetensors"))
        assert counts(dry, *names) == counts(embed(None, *flags), *names)
        written = set(tmp_path.glob("cache/*.safetensors")) - earlier
        tensors = [tensor for path in written for tensor in load_file(path).values()]
        assert dry.json["bytes"] == sum(tensor.nbytes for tensor in tensors) > 0


def test_a_failed_run_keeps_its_shards_and_the_old_version(
    embed, tiny_model, tmp_path, monkeypatch
):
    embed({"a": "a fox"})
    honest, calls = encoder.TextEncoder.encode, []

    def failing(self, *arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return honest(self, *arguments)

    monkeypatch.setattr(encoder.TextEncoder, "encode", failing)
    assert "resume" in embed(PROMPTS, "--shard-size", 2, status=130).err
    assert set(Cache(tmp_path / "cache")) == {"", "a"}
    assert counts(embed(PROMPTS, "--shard-size", 2)) == (6, 0, 0, 2)
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), PROMPTS | {"a": "a fox"})


def test_bad_rows_are_refused_before_the_model_loads(embed, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder.TextEncoder, "__init__", None)
    (tmp_path / "prompts.jsonl").write_text(
        '{"id": 1, "prompt": "a"}\n{"id": "1", "prompt": "b"}\n'
    )
    message = embed(None, status=2).json["error"]
    assert "line 1" in message
    assert "line 2" in message


@pytest.mark.parametrize(
    ("spoil", "check"),
    [
        (lambda tensor: tensor[1:], "shapes"),
        (torch.Tensor.half, "shapes"),
        (lambda tensor: tensor - torch.inf, "finite"),
    ],
)
def test_a_tensor_that_is_not_as_planned_is_not_stored(toy, spoil, check):
    toy.encode = lambda texts, _: [spoil(tensor_of("one", text)) for text in texts]
    with pytest.raises(KilnError, match=f"{check}: FAILED.*'a'"):
        toy.update({"a": "ant"})
    assert not toy.folder.shards()


def test_rows_are_sampled_throughout_a_run_as_time_allows(toy, monkeypatch):
    sampled = []
    toy.check = lambda row, _: sampled.append(row.id)
    # A row takes 1 s and a sample 0.14 s, so 3% of the time pays for every fifth.
    monkeypatch.setattr(time, "monotonic", lambda: len(toy.encoded) + 0.14 * len(sampled))
    toy.update({f"id{number}": f"text {number}" for number in range(10)}, shard_size=1)
    assert sampled == ["id0", "id4", "id9"]


def test_auto_lets_a_quarter_or_a_thousand_ids_go_and_no_more(toy):
    def keep(count):
        rows = dict.fromkeys(map(str, range(count)), "a")
        return toy.update(rows, max_removed="auto", shard_size=1000)

    published = keep(4400)["rows"]
    for limit in (1100, 1000):
        with pytest.raises(KilnError, match=f"max-removed is {limit:,}"):
            keep(published - limit - 1)
        published = keep(published - limit)["rows"]


def test_max_skipped_is_held_and_no_empty_cache_is_published(toy):
    rows = {"a": "ant", "b": "!bear", "c": "!camel"}
    with pytest.raises(KilnError, match="raise --max-skipped from 1"):
        toy.update(rows, on_error="skip", max_skipped=1)
    assert toy.update(rows, on_error="skip", max_skipped=2)["skipped"] == 2
    with pytest.raises(KilnError, match="Nothing is left to publish"):
        toy.update({"b": "!bear"}, on_error="skip")
    toy.assert_holds({"a": "ant"})


def test_a_row_refused_while_planning_stops_the_run_before_any_encoding(toy):
    with pytest.raises(KilnError, match="unmeasurable"):
        toy.update({"a": "ant", "b": "?bear"})
    assert toy.encoded == []


def test_another_store_dtype_needs_a_rebuild(embed):
    embed({"a": "a fox"})
    assert "store_dtype: was 'bfloat16'" in embed(None, "--store-dtype", "float16", status=2).err


def test_everything_follows_the_umask(embed, tmp_path):
    before = os.umask(0o027)
    try:
        embed(PROMPTS)
    finally:
        os.umask(before)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("cache/**/*")}
    assert modes == {0o640, 0o750}


def test_the_index_can_be_left_out(embed, tmp_path):
    embed(PROMPTS)
    embed({"new": "a newt"}, "--skip-index")
    assert not (tmp_path / "cache/index.json").exists()
    assert len(Cache(tmp_path / "cache")) == 8


def test_a_run_with_nothing_to_do_imports_nothing_heavy(embed, tiny_model, tmp_path):
    embed(PROMPTS)
    command = [sys.executable, "-X", "importtime", "-m", "tensorkiln", "embed", "--json"]
    paths = ["--model", tiny_model(), "--prompts", "prompts.jsonl", "--out", "cache"]
    done = subprocess.run([*command, *paths], capture_output=True, text=True, cwd=tmp_path)
    assert json.loads(done.stdout)["encoded"] == 0
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "tensorkiln.store.update" in imported
    assert not imported & {"torch", "transformers", "dagster", "huggingface_hub"}


def test_ranks_share_the_units_and_any_number_resumes(embed, tiny_model, tmp_path):
    prompts = {f"p{n}": f"a fox, {n % 150} times" for n in range(200)}
    write_prompts(tmp_path / "prompts.jsonl", prompts)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    flags = ["--model", tiny_model(), "--prompts", "prompts.jsonl", "--out", "cache", "--json"]
    flags += ["--shard-size", "2", "--compute-dtype", "float32"]
    command = [*torchrun, "--local-addr", "127.0.0.1", "-m", "tensorkiln", "embed", *flags]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=600)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["encoded"], result["shards"], len(shards(tmp_path))) == (151, 101, 101)
    receipts = [json.loads(path.read_text()) for path in tmp_path.glob("cache/.kiln/work/*-*.json")]
    assert len({receipt["encoder_loaded_at"] for receipt in receipts} - {None}) == 2

    (tmp_path / "cache" / min(shards(tmp_path))).unlink()
    assert embed(None, "--shard-size", 2).json["shards"] == 1
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), prompts)


def test_a_dry_run_counts_the_rows_that_a_cut_shard_has_lost(embed, tmp_path):
    embed(PROMPTS)
    [shard] = (tmp_path / "cache").glob("*.safetensors")
    os.truncate(shard, shard.stat().st_size - 1)
    forecast = embed(None, "--dry-run")
    assert shard.name in forecast.err
    assert forecast.json["encoded"] == embed(None).json["encoded"] == 1


def test_ids_that_the_sources_lack_are_counted(embed):
    embed(PROMPTS)
    assert embed({"fox": PROMPTS["fox"]}).json["kept"] == len(PROMPTS) - 1
    assert embed(None, "--prune").json["kept"] == 0


def test_a_cache_of_another_pipeline_is_refused(embed, tmp_path):
    Toy(tmp_path / "cache").update({"a": "ant"})
    assert "is a cache of toy" in embed(PROMPTS, "--rebuild", status=2).err


def test_publishing_many_shards_shows_its_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    lines = []
    with progress.forwarding_log(lambda _, line: lines.append(line)):
        Toy(tmp_path / "cache").update({str(n): f"row {n}" for n in range(40)}, shard_size=1)
    assert {"Listing: 40 of 40 shards", "Collecting: 40 of 40 shards"} <= set(lines)
