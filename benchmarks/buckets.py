"""A real MinIO on this machine, behind a proxy that adds 30 ms to each request.

    python -m benchmarks.buckets idle shards loader
    python -m benchmarks.buckets build --prompts FILE

The server, the proxy and the client share the machine's cores.
litdata is measured if it is installed, without obstore, through which it takes no plain HTTP.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import loader
from benchmarks.machine import describe
from tensorkiln import TrainingSet
from tensorkiln.cli.main import main as tensorkiln
from tensorkiln.core.files.paths import any_path
from tests.buckets import servers

REQUESTS = multiprocessing.Value("q")
_RANGE_BYTES, _THREADS = 8 << 20, 32


def count_request(*_):
    with REQUESTS.get_lock():
        REQUESTS.value += 1


def measured(work):
    """Its seconds and its requests."""
    before, started = REQUESTS.value, time.perf_counter()
    work()
    return time.perf_counter() - started, REQUESTS.value - before


def in_turns(work, rounds):
    found = defaultdict(list)
    for name in list(work) * rounds:
        found[name].append(measured(work[name]))
    return {
        name: list(map(statistics.median, zip(*runs, strict=True))) for name, runs in found.items()
    }


def build(folder, options):
    def embed(place):
        flags = ["--model", options.model, "--prompts", options.prompts, "--compute-dtype=float32"]
        command = [sys.executable, "-m", "tensorkiln", "embed", *flags]
        subprocess.run(
            [*command, f"--out={place}/{time.time_ns()}"], check=True, capture_output=True
        )

    work = {"folder": partial(embed, folder), "bucket": partial(embed, "s3://kiln")}
    for name, (seconds, requests) in in_turns(work, options.rounds).items():
        print(f"embed to a {name}: {seconds:.1f} s, {requests:.0f} requests")


def idle(folder, options):
    for count in (1_000, 100_000):
        loader.write_cache(folder / str(count), {"states": [4]}, count)
        assert not tensorkiln(["cache", "copy", str(folder / str(count)), f"s3://kiln/{count}"])
        again = partial(loader.write_cache, any_path(f"s3://kiln/{count}"), {"states": [4]}, count)
        again()
        seconds, requests = measured(again)
        print(f"nothing changed in {count:,} rows: {seconds:.1f} s, {requests} requests")


def shards(folder, options):
    for count in (1_000, 11_000):  # in shards of 500 rows
        place = any_path(f"s3://kiln/shards-{count}")
        _, requests = measured(partial(loader.write_cache, place, {"states": [4]}, count))
        print(f"a build of {count // 500} shards: {requests} requests")


def download(s3, ranges):
    def get(where):
        key, start, end = where
        s3.get_object(Bucket="kiln", Key=key, Range=f"bytes={start}-{end - 1}")["Body"].read()

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(get, ranges))


def as_integers(sample):
    """The same bytes as the loader reads, since litdata stores no bfloat16."""
    shapes = [shape for cache in loader.SHAPES.values() for shape in cache.values()]
    return [torch.randint(1 << 15, shape, dtype=torch.int16) for shape in shapes]


def reading(folder, options):
    import boto3
    from botocore.config import Config

    count = options.samples
    loader.write_set(folder / "set", count, count)
    assert not tensorkiln(["cache", "copy", str(folder / "set"), "s3://kiln/set"])
    sizes = {
        str(path.relative_to(folder)): path.stat().st_size
        for path in folder.glob("set/caches/*/*.safetensors")
    }
    ranges = [
        (key, start, min(size, start + _RANGE_BYTES))
        for key, size in sizes.items()
        for start in range(0, size, _RANGE_BYTES)
    ]
    s3 = boto3.client("s3", config=Config(max_pool_connections=_THREADS))
    kept = TrainingSet("s3://kiln/set", local_dir=folder / "kept")

    def epoch(samples):
        return partial(loader.drain, partial(samples.loader, loader.BATCH_SIZE, num_workers=2))

    work = {"plain parallel download": partial(download, s3, ranges)}
    work["tensorkiln"] = epoch(TrainingSet("s3://kiln/set"))
    if find_spec("litdata"):
        import litdata

        litdata.optimize(
            as_integers, list(range(count)), str(folder / "lit"), chunk_bytes="64MB", num_workers=1
        )
        for path in (folder / "lit").iterdir():
            s3.upload_file(path, "kiln", f"lit/{path.name}")

        def stream(workers):
            own = {"shuffle": True, "cache_dir": tempfile.mkdtemp(dir=folder)}
            samples = litdata.StreamingDataset("s3://kiln/lit", **own)
            return litdata.StreamingDataLoader(
                samples, batch_size=loader.BATCH_SIZE, num_workers=workers
            )

        work |= {f"litdata, {n} workers": partial(loader.drain, partial(stream, n)) for n in (0, 2)}
    found = in_turns(work, options.rounds)
    found |= {f"tensorkiln with local_dir, epoch {n}": measured(epoch(kept)) for n in (1, 2)}
    print(f"{count} samples of {sum(sizes.values()) / count / 1e6:.1f} MB")
    for name, (seconds, requests) in found.items():
        rate, each = count / seconds, 1000 * requests / count
        print(f"{name:38}{rate:6,.0f} samples/s{each:7,.0f} requests a thousand")


def main():
    steps = {"build": build, "idle": idle, "shards": shards, "loader": reading}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="+", choices=steps)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--samples", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--link", type=float, help="limit the answers to so many MB/s")
    options = parser.parse_args()
    if "build" in options.steps and not options.prompts:
        parser.error("build needs --prompts")
    print(describe())
    with tempfile.TemporaryDirectory() as scratch, servers.minio_server(Path(scratch)) as port:
        proxy = servers.Proxy(port, 0.03, options.link and options.link * 1e6)
        proxy.fault = count_request
        multiprocessing.get_context("fork").Process(target=proxy.serve_forever, daemon=True).start()
        os.environ.update(servers.variables(proxy.server_port))
        for step in options.steps:
            steps[step](Path(scratch), options)


if __name__ == "__main__":
    main()
