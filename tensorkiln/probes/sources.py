"""Where each recorder leaves its snapshots."""

import re
from collections import defaultdict
from pathlib import Path

from tensorkiln.core.errors import InputError
from tensorkiln.probes.settings import Family, Layout, ProbeSettings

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


def wanted_snapshots(settings: ProbeSettings, name: str) -> list[Path]:
    """A family's files that belong in the dataset. A recorder that runs ahead adds none."""
    found = {other: find_snapshots(family) for other, family in settings.every_family().items()}
    if settings.max_prompts == "all":
        prompt_ids = set(found[name]).intersection(*found.values())
        if not prompt_ids:
            raise InputError("No prompt has a snapshot in every family yet.")
    else:
        prompt_ids = {prompt_id for prompt_id in found[name] if prompt_id < settings.max_prompts}
    return [path for prompt_id in sorted(prompt_ids) for path in found[name][prompt_id]]
