"""The short form of the fault harness. `python -m benchmarks.faults` is the long one."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.buckets.servers import minio_program

KILLS = {"embed": 6, "embed-media": 2, "probe": 2, "convert": 1, "gc": 2, "repair": 1}
KILLS |= {"migrate": 3, "merge": 3}
IN_A_BUCKET = {"embed@bucket": 6, "gc@bucket": 1}


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and reads /proc")
@pytest.mark.parametrize("kills", [KILLS, IN_A_BUCKET], ids=["folder", "bucket"])
def test_no_signal_breaks_a_promise(kills):
    if kills is IN_A_BUCKET:
        minio_program()
    command = [sys.executable, "-m", "tests.faults.harness", "--also", "SIGTERM", "--"]
    command += [f"{name}={count}" for name, count in kills.items()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    trials = [json.loads(line) for line in done.stdout.splitlines()]
    assert Counter(one["scenario"] for one in trials if one["signal"] == "SIGKILL") == kills
    assert {one["target"] for one in trials} == {"process", "one rank", "all ranks", "launcher"}
