"""What a trainer uses: lengths, variants, padding, dropout, the sampler, and the example."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln import Cache, LengthSampler
from tensorkiln.store.format.tags import add_tag
from tensorkiln.store.read.shards import ShardReader
from tests.store.toy import Toy

ROWS = {"": "-"} | {f"p{number}": f"{number}".rjust(3 + number % 37) for number in range(240)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    toy = Toy(tmp_path_factory.mktemp("training") / "cache")
    toy.update(ROWS, shard_size=20)
    return toy.root


@pytest.fixture(scope="module", params=["catalogue", "index alone"])
def cache(root, request):
    if request.param == "catalogue":
        return Cache(root)
    ignore = shutil.ignore_patterns(".kiln")
    return Cache(shutil.copytree(root, root.with_name("bare"), ignore=ignore))


def test_lengths_and_sampling_read_no_tensor(cache, monkeypatch):
    monkeypatch.setattr(ShardReader, "_fill", None)
    assert cache.lengths.tolist() == [len(ROWS[id]) for id in cache]
    assert not cache.lengths.flags.writeable
    assert len(list(LengthSampler(cache, 7))) == 35


def test_variants_come_in_the_order_of_their_numbers(toy):
    ids = [f"a#{number}" for number in range(12)]
    toy.update(dict.fromkeys([*ids, "a#1#0", "a#x", "a!", "ab#0", "7#0", "é#0", "b"], "x"))
    cache = Cache(toy.root)
    assert cache.variants("a") == ids
    assert [cache.variants(id) for id in ("a#1", 7, "é", "b")] == [
        ["a#1#0"],
        ["7#0"],
        ["é#0"],
        ["b"],
    ]
    with pytest.raises(KeyError):
        cache.variants("c")


def test_pad_to_fixes_the_shape_and_never_cuts(cache):
    padded, mask = cache.batch(["p0", "p5"], pad_to=10)
    assert (padded.shape, mask.sum(1).tolist()) == ((2, 10, 4), [3, 8])
    assert torch.equal(padded[1, :8], cache.get("p5"))
    assert not padded[~mask].any()
    with pytest.raises(ValueError, match="'p5' has 8 tokens"):
        cache.batch(["p0", "p5"], pad_to=7)


def test_dropout_swaps_in_the_empty_prompt(cache):
    def dropped(ids, **options):
        padded, mask = cache.batch(ids, dropout=0.25, **options)
        short = mask.sum(1) == 1
        assert (padded[short, 0] == cache.get("")).all()
        return {id for id, is_short in zip(ids, short, strict=True) if is_short}

    ids = list(ROWS)[1:]
    assert 40 < len(dropped(ids, seed=1)) < 80
    assert dropped(ids, seed=1) == dropped(ids[::-1], seed=1) != dropped(ids, seed=2)
    torch.manual_seed(0)
    assert dropped(ids) != dropped(ids)
    with pytest.raises(KeyError):
        cache.batch(["nobody"], dropout=1)


@given(
    count=st.integers(0, 240),
    batch_size=st.integers(1, 9),
    ranks=st.integers(1, 5),
    window=st.integers(1, 300),
    drop_last=st.booleans(),
)
def test_ranks_share_an_epoch_evenly(cache, count, batch_size, ranks, window, drop_last):
    ids = list(ROWS)[1 : 1 + count]
    options = {"ids": ids, "world_size": ranks, "window": window, "drop_last": drop_last}
    samplers = [LengthSampler(cache, batch_size, rank=rank, **options) for rank in range(ranks)]
    epochs = [list(sampler) for sampler in samplers]
    assert {len(epoch) for epoch in epochs} == {len(samplers[0])}
    batches = [batch for epoch in epochs for batch in epoch]
    seen = Counter(id for batch in batches for id in batch)
    assert all(0 < len(batch) <= batch_size for batch in batches)
    if drop_last:
        assert len(seen) == seen.total() == count - count % (batch_size * ranks)
    else:
        assert seen.keys() == set(ids)
        assert seen.total() - count < ranks


def test_the_order_depends_on_seed_and_epoch_and_can_be_resumed(cache):
    sampler = LengthSampler(cache, 4, seed=1)
    first = list(sampler)
    assert first == list(LengthSampler(cache, 4, seed=1)) != list(LengthSampler(cache, 4, seed=2))
    sampler.set_epoch(1)
    assert list(sampler) != first
    sampler.set_epoch(0, start=50)
    assert (list(sampler), len(sampler)) == (first[50:], 10)
    with pytest.raises(ValueError, match="rank"):
        LengthSampler(cache, 4, world_size=2)


def test_batches_have_similar_lengths_and_near_reads(cache, root):
    index = json.loads((root / "index.json").read_text())

    def padding(batches):
        return sum(int((~cache.batch(batch)[1]).sum()) for batch in batches)

    def most_shards(batches):
        runs = (batches[start : start + 10] for start in range(0, 60, 10))
        return max(len({index[id] for batch in run for id in batch}) for run in runs)

    near = list(LengthSampler(cache, 4, window=40))
    ids = sorted(list(ROWS)[1:], key=lambda id: int(id[1:]) * 101 % 241)
    scattered = [ids[start : start + 4] for start in range(0, 240, 4)]
    assert padding(near) < padding(scattered) / 5
    assert most_shards(near) <= 4 < most_shards(scattered)


def test_the_example_trains_on_two_ranks_from_pinned_versions(tmp_path):
    for name in ("a", "b"):
        toy = Toy(tmp_path / name)
        add_tag(toy.folder, "run-1", toy.update(ROWS, model=name, shard_size=100)["version"])
        toy.update({"later": "another version"}, model=name)
        toy.gc()
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [Path(__file__).parents[2] / "examples/train.py", "a", "b", "--version", "run-1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | loopback | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env=environment, timeout=600
    )
    assert done.returncode == 0, done.stderr[-5000:]
    losses = [float(loss) for loss in re.findall(r"15 steps, loss (\S+)", done.stdout)]
    assert len(losses) == 3
    assert losses[-1] < losses[0]
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "tensorkiln.store.read.bare" in imported
    assert not imported & {"dagster", "transformers", "pydantic", "cyclopts"}
