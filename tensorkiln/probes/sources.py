"""Finding the snapshots of each family."""

import re
from collections import defaultdict
from pathlib import Path

from tensorkiln.core.errors import InputError
from tensorkiln.probes.layouts import LAYOUTS
from tensorkiln.probes.settings import Family, ProbeSettings


def find_snapshots(family: Family) -> dict[int, list[Path]]:
    """Each prompt's files: several where more than one GPU recorded it."""
    layout = LAYOUTS[family.layout]
    if not family.root.is_dir():
        raise InputError(f"{family.root} is not a folder. Give the one that holds {layout.files}.")
    found = defaultdict(list)
    for path in sorted(family.root.glob(layout.files)):
        number = re.search(layout.prompt_id, path.relative_to(family.root).as_posix())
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
