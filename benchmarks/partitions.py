"""The sensor, `status`, `backfill` and the UI's queries on a cache of many partitions.

The model is tiny and a shard holds one prompt, so what is measured is the bookkeeping.
`watch` stands alone: it gives a sensor a million empty captions, and deletes them afterwards.
"""

import argparse
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import dagster as dg

from benchmarks.dagster_overhead import timed
from tensorkiln import project_definitions
from tensorkiln.jobs.instance import open_instance
from tensorkiln.project.file import load_project
from tests.tiny import make_model, write_prompts

QUERIES = {
    "lineage graph": "{assetNodes{staleStatus partitionStats{numMaterialized numPartitions}}}",
    "partitions tab": """{assetNodeOrError(assetKey: {path: ["train", "shards"]}){... on AssetNode{
        partitionKeys
        assetPartitionStatuses{... on DefaultPartitionStatuses{materializedPartitions}}
    }}}""",
}


def create(folder, partitions):
    make_model(folder / "model")
    write_prompts(folder / "prompts/a.jsonl", {f"p{n}": f"fox {n}" for n in range(partitions - 1)})
    entry = {"model": "model", "prompts": "prompts", "out": "cache", "shard_size": 1}
    project = {"embeddings": {"train": entry}, "sensors": {"running": False}}
    (folder / "tensorkiln.yaml").write_text(json.dumps(project))
    flags = ["--model", folder / "model", "--prompts", folder / "prompts", "--shard-size", 1]
    timed("embed", *flags, "--out", folder / "cache")
    seconds, _ = timed("backfill", "--project", folder)
    print(f"first backfill, which records {partitions:,} built partitions: {seconds:.0f} s")


def watch(folder, files):
    """Tick as the daemon does, with its defaults, from new files until a run is requested."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for number in range(files):
            part = f"{scratch}/captions/{number // 10_000}"
            if number % 10_000 == 0:
                os.makedirs(part)
            Path(f"{part}/{number}.txt").touch()
        entry = {"model": "org/never-loaded", "prompts": "captions", "out": "cache"}
        Path(scratch, "tensorkiln.yaml").write_text(json.dumps({"embeddings": {"train": entry}}))
        definitions = project_definitions(scratch)
        sensor, cursor, seconds = definitions.resolve_sensor_def("train_sensor"), None, []
        with open_instance(load_project(scratch)) as instance:
            first = time.perf_counter()
            while True:
                context = dg.build_sensor_context(instance, cursor=cursor, definitions=definitions)
                started = time.perf_counter()
                tick = sensor.evaluate_tick(context)
                seconds.append(time.perf_counter() - started)
                print(f"  {seconds[-1]:.2f} s: {tick.skip_message or 'A run is requested.'}")
                if tick.run_requests:
                    break
                cursor = tick.cursor
                for event in tick.asset_events:
                    instance.report_runless_asset_event(event)
                time.sleep(max(0, sensor.minimum_interval_seconds - seconds[-1]))
        print(
            f"{files:,} files: a run is requested after {time.perf_counter() - first:.0f} s and "
            f"{len(seconds)} ticks, of which the longest took {max(seconds):.1f} s; "
            f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB"
        )


def tick_seconds(folder):
    definitions = project_definitions(folder)
    with open_instance(load_project(folder)) as instance:
        context = dg.build_sensor_context(instance, definitions=definitions)
        sensor = definitions.resolve_sensor_def("train_sensor")
        started = time.perf_counter()
        sensor.evaluate_tick(context)
        return time.perf_counter() - started


def time_queries(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tensorkiln", "ui", "--project", folder, "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as ui:
        try:
            next(line for line in ui.stderr if "The UI is at" in line)
            for name, query in QUERIES.items():
                body, seconds = json.dumps({"query": query}).encode(), []
                headers = {"Content-Type": "application/json"}
                for _ in range(3):
                    started = time.perf_counter()
                    request = urllib.request.Request(
                        f"http://127.0.0.1:{port}/graphql", body, headers
                    )
                    with urllib.request.urlopen(request) as reply:
                        assert "errors" not in json.load(reply)
                    seconds.append(time.perf_counter() - started)
                print(f"the query behind the {name}: {statistics.median(seconds):.2f} s")
        finally:
            ui.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["create", "measure", "watch"])
    parser.add_argument("folder", type=lambda name: Path(name).absolute())
    parser.add_argument("--partitions", type=int, default=10_000)
    parser.add_argument("--files", type=int, default=1_000_000, help="for `watch`")
    arguments = parser.parse_args()
    folder = arguments.folder
    if arguments.step == "create":
        create(folder, arguments.partitions)
        return
    if arguments.step == "watch":
        folder.mkdir(parents=True, exist_ok=True)
        watch(folder, arguments.files)
        return
    print(f"status: {timed('status', '--project', folder)[0]:.1f} s")
    print(f"backfill with nothing to do: {timed('backfill', '--project', folder)[0]:.1f} s")
    write_prompts(folder / f"prompts/{time.time_ns()}.jsonl", {f"new-{time.time_ns()}": "a newt"})
    print(f"backfill of one new shard: {timed('backfill', '--project', folder)[0]:.1f} s")
    time_queries(folder)
    print(f"sensor tick: {tick_seconds(folder):.2f} s")


if __name__ == "__main__":
    main()
