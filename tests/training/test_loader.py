import json
import re
import signal
import subprocess
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln import Cache, KilnError, TrainingSet
from tensorkiln.cli.main import main
from tensorkiln.training.read.memory import empty
from tensorkiln.training.read.order import batched, for_ranks
from tests.checkpoints.runs import same_tensors, weights
from tests.training.conftest import add
from tests.training.pipelines import make_denoiser

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
SIZES = [(64, 64), (128, 32), (64, 64), (48, 80)]
IDS = [f"{number:02}" for number in range(23)]


@pytest.fixture(scope="module")
def folder(whole, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := tmp_path_factory.mktemp("loader"))
        for seed, id in enumerate(IDS):
            add(f"{id}.png", f"first {id}\nsecond {id}", seed, SIZES[seed % 4])
        flags = f"--pipeline={whole('flux')[1]}", "--data=photos", "--out=set", "--caption-lines"
        flags += "--resolution", "64", "32", "--mirror", "--max-sequence-length=8"
        assert not main(["prepare", *flags, "--store-dtype=float32", "--compute-dtype=float32"])
    return root / "set"


@pytest.fixture(scope="module")
def samples(folder):
    return TrainingSet(folder)


def by_id(batches):
    """All that was drawn for each sample."""
    keys = "ids", "captions", "mirrored", "latents", "prompt_embeds", "pooled_prompt_embeds"
    rows = [row for batch in batches for row in zip(*map(batch.get, keys), strict=True)]
    return sorted(
        (id, text, *(float(one.double().sum()) for one in rest)) for id, text, *rest in rows
    )


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(1, 6), st.data())
def test_any_ranks_share_what_is_left_of_an_order(buckets, size, data):
    buckets, drop_last = np.array(buckets), data.draw(st.booleans())
    order = batched(np.arange(len(buckets)), buckets, size, [0], drop_last=drop_last)
    done, seen = 0, []
    for last in (False, False, True):
        ranks = data.draw(st.integers(1, 7))
        bounds = for_ranks(order, done, ranks, drop_last=drop_last)
        steps, odd = divmod(len(bounds) - 1, ranks)
        counts = np.diff(bounds)
        assert not odd
        assert (counts == size).all() if drop_last else (counts <= size).all()
        assert counts.all() or (counts.max() == 1 and (counts == 0).sum() < ranks)
        for batch in range(ranks * (steps if last else data.draw(st.integers(0, steps)))):
            done = bounds[batch + 1]
            seen += list(items := order.items[bounds[batch] : done])
            assert len(set(buckets[items])) <= 1
    assert len(set(seen)) == len(seen)
    assert drop_last or len(seen) == len(buckets)


stage = st.tuples(st.integers(1, 3), st.integers(2, 5), st.integers(0, 2), st.integers(0, 2))


@settings(max_examples=30)
@given(st.lists(stage, min_size=1, max_size=3))
def test_resuming_on_other_ranks_workers_and_batch_sizes(samples, stages):
    options = {"seed": 3, "caption_dropout": 0.3}
    state, batches, spare = None, [], 0
    for number, (ranks, size, workers, steps) in enumerate(stages, 1 - len(stages)):
        states, lengths = [], set()
        for rank in range(ranks):
            loader = samples.loader(
                size, rank=rank, world_size=ranks, num_workers=workers, **options
            )
            loader.load_state_dict(state) if state else loader.set_epoch(4)
            own = list(islice(loader, steps if number else None))
            batches += own
            lengths.add(len(own))
            states.append(json.loads(json.dumps(loader.state_dict())))
        assert len(lengths) == 1
        assert all(one == states[0] for one in states)
        state, spare = states[-1], ranks - 1
        if state["epoch"] == 5:
            break
    alone = samples.loader(4, **options)
    alone.set_epoch(4)
    assert set(found := by_id(batches)) == set(by_id(alone))
    assert len(found) <= len(IDS) + spare * (len(stages) > 1)


def test_epochs_differ_and_follow_from_the_seed(samples):
    loader = samples.loader(4, seed=1, caption_dropout=0.25)
    length, epochs = len(loader), [list(loader) for _ in range(12)]
    assert (loader.epoch, len(epochs[0])) == (12, length)
    assert len({str([batch["ids"] for batch in epoch]) for epoch in epochs}) == 12
    assert by_id(samples.loader(3, seed=1, caption_dropout=0.25)) == by_id(epochs[0])
    assert by_id(samples.loader(4, seed=2, caption_dropout=0.25)) != by_id(epochs[0])
    batches = [batch for epoch in epochs for batch in epoch]
    words = Counter(text.partition(" ")[0] for batch in batches for text in batch["captions"])
    assert [words[word] / 276 for word in ("", "first", "second")] == pytest.approx(
        [0.25, 0.375, 0.375], abs=0.08
    )
    small = sum(len(one["ids"]) for one in batches if one["latents"][0, 0].numel() <= 16)
    mirrored = sum(int(batch["mirrored"].sum()) for batch in batches)
    assert [small / 276, mirrored / 276] == pytest.approx([0.5, 0.5], abs=0.1)


def test_a_latent_is_drawn_from_its_own_copy(samples, folder):
    cache, texts, noise = Cache(folder / "caches/latents"), Cache(folder / "caches/flux-clip"), []
    for batch in samples.loader(4, caption_dropout=0.5):
        copy = "@32" * (batch["latents"][0, 0].numel() <= 16)
        for at, id in enumerate(batch["ids"]):
            own = cache.tensors(f"{id}.png{copy}{'@mirrored' * bool(batch['mirrored'][at])}")
            noise.append(((batch["latents"][at] - own["mean"]) / own["std"]).flatten())
            assert torch.equal(
                batch["pooled_prompt_embeds"][at], texts.by_prompt(batch["captions"][at])
            )
    assert [torch.cat(noise).mean(), torch.cat(noise).std()] == pytest.approx([0, 1], abs=0.03)


def test_the_remainder(samples):
    def counts(size, **options):
        loaders = [
            samples.loader(size, rank=r, world_size=4, shuffle=False, **options) for r in range(4)
        ]
        return [[len(batch["ids"]) for batch in loader] for loader in loaders]

    assert sum(map(sum, counts(4))) == 23
    assert counts(4, drop_last=True) == [[4]] * 4
    assert counts(1) == [[1] * 6] * 4
    with pytest.raises(KilnError, match="no step is left"):
        counts(16, drop_last=True)


def test_a_split_goes_by_the_id(samples):
    train, held = samples.split(0.3)
    assert sorted([*train, *held]) == IDS
    assert 0 < len(held) == len(list(held)) < len(train)
    assert set(samples.split(0.1)[1]) < set(held)
    assert [row[0] for row in by_id(held.loader(4))] == list(held)
    assert next(iter(held)) not in train


def test_a_state_that_would_repeat_samples_is_refused(samples):
    state = samples.loader(4).state_dict()
    for loader, change, message in [
        (samples.loader(4), {"version": "0" * 16}, "version='0000"),
        (samples.loader(4), {"format": 2}, "format version 2"),
        (samples.loader(4, seed=1), {}, "seed=0"),
        (samples.loader(4, shuffle=False), {}, "shuffle=True"),
        (samples.loader(4, drop_last=True), {}, "drop_last=False"),
        (samples.split(0.5)[0].loader(4), {}, "split="),
    ]:
        with pytest.raises(KilnError, match=message):
            loader.load_state_dict(state | change)


def test_accelerate_leaves_it_whole_and_keeps_its_state(folder, tmp_path):
    script = f"""
import itertools, json, accelerate, tensorkiln
accelerator = accelerate.Accelerator(cpu=True)
ids = []
for stop in (2, None):
    loader = accelerator.prepare(tensorkiln.TrainingSet({str(folder)!r}).loader(2, device="cpu"))
    accelerator._custom_objects.clear()
    accelerator.register_for_checkpointing(loader)
    if not stop:
        accelerator.load_state("state")
    ids += [id for batch in itertools.islice(loader, stop) for id in batch["ids"]]
    if stop:  # a second save could overtake the other rank's load
        accelerator.save_state("state")
    accelerator.wait_for_everyone()
json.dump(ids, open(f"ids{{accelerator.process_index}}", "w"))
"""
    (tmp_path / "run.py").write_text(script)
    subprocess.run([*TORCHRUN, "--nproc-per-node=2", "run.py"], cwd=tmp_path, check=True)
    assert (
        sorted(id for path in tmp_path.glob("ids?") for id in json.loads(path.read_text())) == IDS
    )


def test_the_example_is_killed_resumes_on_other_ranks_and_learns(folder, tmp_path, cli):
    make_denoiser("flux").save_pretrained(tmp_path / "transformer")
    example = [ROOT / "examples/finetune_flux.py", folder, "--pipeline", tmp_path, "--epochs=6"]
    example += [
        "--out",
        tmp_path / "run",
        "--learning-rate=0.01",
        "--save-every=1",
        "--batch-size=3",
    ]
    with subprocess.Popen([sys.executable, *example], stdout=subprocess.PIPE, text=True) as first:
        said = "".join(islice(first.stdout, 3))
        first.send_signal(signal.SIGKILL)
    resumed = subprocess.check_output([*TORCHRUN, "--nproc-per-node=2", *example], text=True)
    before, after = (re.findall(r"step (\d+): loss ([\d.]+)", text) for text in (said, resumed))
    assert int(after[0][0]) > 1
    assert np.mean([float(loss) for _, loss in after[-3:]]) < 0.6 * float(before[0][1])

    flags = ["--ckpt-path", tmp_path / "run", "--hf-config", tmp_path / "transformer"]
    assert "logits: ok" in cli("convert", *flags, "--out", tmp_path / "release").out
    assert same_tensors(weights(tmp_path / "release"), weights(tmp_path / "run/transformer"))


def test_memory_is_used_again_only_once_no_view_of_it_is_left():
    first = empty([1 << 20], "bfloat16")
    address, view = first.data_ptr(), first[5:9]
    del first
    others = [empty([1 << 20], "bfloat16") for _ in range(9)]
    assert address not in [one.data_ptr() for one in others]
    del view
    assert empty([1 << 20], "bfloat16").data_ptr() == address
