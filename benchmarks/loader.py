"""A training set's loader, on random tensors of FLUX's real size at 1024 x 1024.

    python -m benchmarks.loader            # beside plain reads, a file for each sample, and litdata
    python -m benchmarks.loader --first-batch 1000000

Everything is in the page cache. The contenders take turns, and each one's median counts.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

from benchmarks.machine import describe
from tensorkiln import TrainingSet
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.rows import Row, TensorType
from tensorkiln.store.format.versions import open_version
from tensorkiln.store.pipeline import AllRows, Inputs, Measure, Pipeline
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.update import update
from tensorkiln.training.format import Sample
from tensorkiln.training.publish import publish_set

BATCH_SIZE = 8
SHAPES = {
    "latents": {"mean": [16, 128, 128], "std": [16, 128, 128]},
    "flux-t5": {"states": [512, 4096]},
    "flux-clip": {"states": [768]},
}
FIRST_BATCH = """
import sys, time, torch
started = time.perf_counter()
from tensorkiln import TrainingSet
next(iter(TrainingSet(sys.argv[1]).loader(8, rank=3, world_size=8, num_workers=2)))
print(f"first batch after {time.perf_counter() - started:.2f} s, without torch's import")
"""


class RandomEncoder:
    def __init__(self, shapes, *_):
        self.shapes, self.record, self.loaded_at = shapes, {}, time.time()

    def prepare(self, rows):
        return rows

    def encode(self, rows, advance):
        return [
            {n: torch.rand(s, dtype=torch.bfloat16) for n, s in self.shapes.items()} for _ in rows
        ]

    def check(self, row, encoded):
        return None


def write_cache(folder, shapes, count):
    rows = [Row(str(number), str(number), f"caption {number}") for number in range(count)]
    kinds = [TensorType(name, "bfloat16", shape) for name, shape in shapes.items()]
    inputs = Inputs({}, {}, kinds, AllRows(rows), lambda new: [Measure(1)] * len(new))
    names = dict.fromkeys(["name", "noun", "section", "subject"], "rows")
    pipeline = Pipeline(
        **names,
        settings=CacheSettings,
        stamps=lambda _: {},
        inspect=lambda *_: inputs,
        load_encoder=partial(RandomEncoder, shapes),
    )
    version = update(pipeline, CacheSettings(model="random", out=folder))["version"]
    return Folder(folder), open_version(Folder(folder), version)


def write_set(folder, stored, count, buckets=1):
    """With more samples than `stored`, many point at the same tensors."""
    caches = {n: write_cache(folder / "caches" / n, shapes, stored) for n, shapes in SHAPES.items()}

    def row(number):
        own = str(number % stored)
        sample = Sample(own, [own], 1, [[1, 128, 128 + number % buckets]])
        return Row(f"photos/{number:09}", own, f"/photos/{number}.jpg", 1, json.dumps(sample))

    facts = {"family": "flux", "copies": [""], "length": 512}
    publish_set(Folder(folder), caches, map(row, range(count)), facts)


def plain_reads(files, count, size, held):
    """As many bytes from the largest shard, in shuffled pieces, into memory for `held` samples."""
    memory = np.empty((held, size // 4096 + 2, 4096), np.uint8).reshape(held, -1)
    memory = memory[:, -memory.ctypes.data % 4096 :][:, :size]  # some CPUs are slow otherwise
    with open(max(files, key=os.path.getsize), "rb") as file:
        places = os.path.getsize(file.name) // size
        for turn, number in enumerate(random.sample(range(count), count)):
            os.preadv(file.fileno(), [memory[turn % held]], number % places * size)


def stacked(paths):
    samples = list(map(load_file, paths))
    return {name: torch.stack([one[name] for one in samples]) for name in samples[0]}


def as_integers(path):
    """The same bytes, since litdata stores no bfloat16."""
    return {name: tensor.view(torch.int16) for name, tensor in load_file(path).items()}


def drain(make):
    for _ in make():
        pass


def measure(folder, count, rounds):
    write_set(folder / "set", count, count)
    samples, names = (
        TrainingSet(folder / "set"),
        ("latents", "prompt_embeds", "pooled_prompt_embeds"),
    )
    files = [folder / f"{number}.safetensors" for number in range(count)]
    for id, path in zip(samples, files, strict=True):
        save_file({name: samples[id][name] for name in names}, path)
    size = sum(tensor.nbytes for tensor in load_file(files[0]).values())
    shards = list(folder.glob("set/caches/*/*.safetensors"))
    work = {
        "plain reads": partial(plain_reads, shards, count, size, BATCH_SIZE),
        "plain reads over one sample's memory": partial(plain_reads, shards, count, size, 1),
    }
    loaders = {
        "tensorkiln": partial(samples.loader, BATCH_SIZE, sample_latents=False),
        "tensorkiln, drawing latents": partial(samples.loader, BATCH_SIZE),
        "a file for each sample": partial(DataLoader, files, BATCH_SIZE, True, collate_fn=stacked),
    }
    if find_spec("litdata"):
        import litdata

        litdata.optimize(
            as_integers, files, str(folder / "lit"), chunk_bytes="256MB", num_workers=1
        )
        loaders["litdata"] = lambda **options: litdata.StreamingDataLoader(
            litdata.StreamingDataset(str(folder / "lit"), shuffle=True),
            batch_size=BATCH_SIZE,
            **options,
        )
    for name, make in loaders.items():
        for workers in (0, 2):
            work[f"{name}, {workers} workers"] = partial(drain, partial(make, num_workers=workers))
    rates = defaultdict(list)
    for name in list(work) * (rounds + 1):
        started = time.perf_counter()
        work[name]()
        rates[name].append(count / (time.perf_counter() - started))
    print(f"{describe()}; {count} samples of {size / 1e6:.1f} MB")
    medians = {name: statistics.median(found[1:]) for name, found in rates.items()}
    for name, rate in medians.items():
        print(f"{name:42}{rate:7,.0f} samples/s{rate / medians['plain reads']:6.0%} of plain reads")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--first-batch", type=int, help="time that instead, for so many samples")
    parser.add_argument("--folder", type=Path, help="for some 6 GB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        if not options.first_batch:
            measure(Path(scratch), options.samples, options.rounds)
            return
        write_set(Path(scratch), 100, options.first_batch, buckets=40)
        for _ in range(3):
            subprocess.run([sys.executable, "-c", FIRST_BATCH, scratch], check=True)


if __name__ == "__main__":
    main()
