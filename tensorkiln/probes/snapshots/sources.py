"""Finding the snapshots of each family."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.names import is_clutter
from tensorkiln.core.files.paths import require_target
from tensorkiln.core.fingerprint import changed_at, stamp
from tensorkiln.probes.settings import ProbeSettings, SnapshotFamily
from tensorkiln.probes.snapshots.layouts import LAYOUTS


class Snapshots(NamedTuple):
    by_prompt: dict[int, list[Path]]
    """Several where more than one GPU recorded a prompt."""
    unnumbered: list[Path]
    """Files in a snapshot's place whose names give no prompt."""


def find_snapshots(family: SnapshotFamily) -> Snapshots:
    layout = LAYOUTS[family.layout]
    if not family.root.is_dir():
        raise InputError(f"{family.root} is not a folder. Give the one that holds {layout.files}.")
    found, unnumbered = defaultdict(list), []
    for path in _matches(family.root, layout.files.split("/")):
        if number := re.search(layout.prompt_id, path.relative_to(family.root).as_posix()):
            found[int(number[1])].append(path)
        elif not is_clutter(path.name):
            unnumbered.append(path)
    return Snapshots(dict(found), unnumbered)


def misplaced_snapshots(family: SnapshotFamily) -> list[Path]:
    found = (path for glob in LAYOUTS[family.layout].misplaced for path in family.root.glob(glob))
    return sorted(
        path for path in found if not any(map(is_clutter, path.relative_to(family.root).parts))
    )


def _matches(path: Path, patterns: Sequence[str]) -> list[Path]:
    """`Path.glob` would take a closed folder or a broken link for an empty one."""
    require_target(path)
    if not patterns:
        return [path] if path.is_file() else []
    try:
        names = sorted(name for name in os.listdir(path) if fnmatchcase(name, patterns[0]))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [match for name in names for match in _matches(path / name, patterns[1:])]


def wanted_snapshots(settings: ProbeSettings, name: str) -> list[Path]:
    """A family's files that belong in the dataset. A recorder that runs ahead adds none."""
    families = settings.every_family()
    found = {other: find_snapshots(family).by_prompt for other, family in families.items()}
    if settings.max_prompts == "all":
        prompt_ids = set(found[name]).intersection(*found.values())
        if not prompt_ids:
            raise InputError("No prompt has a snapshot in every family yet.")
    else:
        prompt_ids = {prompt_id for prompt_id in found[name] if prompt_id < settings.max_prompts}
    return [path for prompt_id in sorted(prompt_ids) for path in found[name][prompt_id]]


def quiet_prompts(settings: ProbeSettings, cutoff: float) -> set[int]:
    """Those whose snapshots, in every family, have not changed since this time."""
    found = (find_snapshots(family).by_prompt for family in settings.every_family().values())
    quiet = (
        {id for id, paths in one.items() if max(map(changed_at, map(stamp, paths))) <= cutoff}
        for one in found
    )
    return set.intersection(*quiet)
