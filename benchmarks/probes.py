"""Time `tensorkiln probe` at real size, against copying and syncing the bytes that it writes.

python -m benchmarks.probes FOLDER --prepare     writes 2 GB of synthetic snapshots
python -m benchmarks.probes FOLDER
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.machine import describe
from tensorkiln.core.files.atomic import sync
from tensorkiln.core.fingerprint import digest_file
from tensorkiln.probes import demo
from tensorkiln.probes.report.refresh import report
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.update import build_needed
from tensorkiln.probes.write.plan import plan as make_plan
from tensorkiln.probes.write.plan import writing
from tensorkiln.probes.write.publish import publish

PROMPTS = 10


def prepare(folder):
    for prompt_id in range(PROMPTS):
        demo.write_self_forcing(folder / "self", prompt_id, 1536)
        demo.write_causal_forcing(folder / "causal", prompt_id, 1536)
        plain = demo.write_hy_worldplay(folder / "hy", prompt_id, 2048)
        packed = folder / "hy_compressed" / plain.relative_to(folder / "hy")
        packed.parent.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(packed, **np.load(plain))


def settings(folder, hy, prompts):
    roots = {"self_root": "self", "causal_root": "causal", "hy_root": hy, "output_root": "out"}
    return {key: folder / name for key, name in roots.items()} | {"max_prompts": prompts}


def one_run(folder, hy, prompts):
    """Runs in a process of its own, so that the peak is this run's."""
    import tensorkiln.probes.report.measure
    import tensorkiln.probes.write.build  # noqa: F401  start-up is not timed

    chosen = ProbeSettings(**settings(folder, hy, prompts))
    for item in make_plan(chosen).items:
        digest_file(item.sources[0])  # into the page cache, where the copy's input is too
    started = time.perf_counter()
    with writing(chosen) as plan:
        list(build_needed(plan, plan.wanted))
        publish(plan)
        published = time.perf_counter()
        report(plan)
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {
        "dataset_s": published - started,
        "report_s": time.perf_counter() - published,
        "peak_mb": int(peak[1]) * 1024 / 1e6,
    }


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    sync(folder.parent)
    return folder


def copy_seconds(folder):
    target = emptied(folder / "copy")
    target.mkdir()
    started = time.perf_counter()
    for number, item in enumerate((folder / "out").glob("*/prompt_*.pt")):
        sync(shutil.copyfile(item, target / str(number)))
    seconds = time.perf_counter() - started
    emptied(target)
    return seconds


def unchanged_seconds(folder, hy, prompts):
    flags = [f"--{key}={value}" for key, value in settings(folder, hy, prompts).items()]
    started = time.perf_counter()
    command = [sys.executable, "-m", "tensorkiln", "probe", *flags]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prepare", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    folder = arguments.folder
    if arguments.prepare:
        prepare(folder)
        return
    if arguments.one:
        print(json.dumps(one_run(folder, arguments.one[0], int(arguments.one[1]))))
        return
    print(describe())
    cases = [("hy", PROMPTS, arguments.repeats), ("hy", 3, 1), ("hy_compressed", PROMPTS, 1)]
    for hy, prompts, repeats in cases:
        runs = []
        for _ in range(repeats):
            emptied(folder / "out")
            command = [sys.executable, "-m", "benchmarks.probes", folder, "--one", hy, str(prompts)]
            run = json.loads(subprocess.check_output(command))
            run["copy_s"] = copy_seconds(folder)
            run["unchanged_s"] = unchanged_seconds(folder, hy, prompts)
            runs.append(run)
        print(f"{hy}, {prompts} prompts: median (least to most)")
        for key in runs[0]:
            values = [run[key] for run in runs]
            print(
                f"  {key}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
            )


if __name__ == "__main__":
    main()
