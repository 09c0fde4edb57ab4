"""The long form of the fault harness: 1,000 kills of the real commands.

python -m benchmarks.faults [--seed N] [--only SCENARIO ...]

It stops at the first broken promise, and otherwise prints a table. Linux only.
"""

import argparse
import signal
from collections import Counter

from benchmarks.machine import describe
from tests.faults.harness import trials

KILLS = {"embed": 180, "embed-media": 60, "migrate": 240, "merge": 240, "gc": 180, "repair": 60}
KILLS |= {"probe": 20, "convert": 20}
POLITE = [signal.SIGTERM, signal.SIGINT]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=KILLS, default=list(KILLS))
    options = parser.parse_args()
    print(describe())
    print(
        "| command | kills | left old, new | most units repeated: alone, 2 ranks | slowest stop |"
    )
    for name in options.only:
        results = list(trials(name, [signal.SIGKILL] * KILLS[name] + POLITE, options.seed))
        kills, polite = results[: KILLS[name]], results[KILLS[name] :]
        left, targets = (Counter(one[fact] for one in kills) for fact in ("left", "target"))
        repeated = [
            max(
                (one["repeated"] for one in kills if (one["target"] == "process") == alone),
                default="-",
            )
            for alone in (True, False)
        ]
        slowest = max(one["seconds_to_stop"] for one in polite)
        print(
            f"| {name} | {dict(targets)} | {left['old']}, {left['new']} "
            f"| {repeated[0]}, {repeated[1]} | {slowest:.1f} s |",
            flush=True,
        )
