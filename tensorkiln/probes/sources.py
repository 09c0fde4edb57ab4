"""Where each recorder leaves its snapshots."""

import re
from collections import defaultdict
from pathlib import Path

from tensorkiln.core.errors import InputError
from tensorkiln.probes.settings import Family, Layout

PATTERNS: dict[Layout, str] = {
    "self_forcing": "runs/prompt_*.pt",
    "causal_forcing": "runs/prompt_*/feature_snapshots.pt",
    "hy_worldplay": "shard_gpu*/runs/prompt_*/forward/final_hidden_snapshots.npz",
}
_NUMBERS: dict[Layout, re.Pattern[str]] = {
    "self_forcing": re.compile(r"runs/prompt_([0-9]+)\.pt$"),
    "causal_forcing": re.compile(r"runs/prompt_([0-9]+)/"),
    "hy_worldplay": re.compile(r"runs/prompt_([0-9]+)"),
}


def find_snapshots(family: Family) -> dict[int, list[Path]]:
    """Each prompt's files: several where more than one GPU recorded it."""
    if not family.root.is_dir():
        raise InputError(
            f"{family.root} is not a folder. Give the one that holds {PATTERNS[family.layout]}."
        )
    found = defaultdict(list)
    for path in sorted(family.root.glob(PATTERNS[family.layout])):
        number = _NUMBERS[family.layout].search(path.relative_to(family.root).as_posix())
        if number and path.is_file():
            found[int(number[1])].append(path)
    return dict(found)
