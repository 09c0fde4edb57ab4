"""Which folders may hold a dataset, and the lock of its one writer."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.atomic import abandon, missing_folders, remove_temporaries
from tensorkiln.core.files.locks import holding
from tensorkiln.core.files.names import is_clutter
from tensorkiln.core.wording import some
from tensorkiln.probes.read.manifest import (
    MANIFEST,
    PRIVATE,
    REPORT_FILES,
    REPORT_FOLDER,
    DamagedManifestError,
    read_manifest,
)

_ITEM = re.compile(r"prompt_[0-9]{4,}\.pt")


def own_manifest(root: Path) -> tuple[dict[str, Any] | None, str | None]:
    """The manifest, or what is wrong with it where the records can restore it."""
    if root.exists() and not root.is_dir():
        raise InputError(f"{root} is a file. Give a folder as the output root.")
    has_records = (root / PRIVATE / "records").is_dir()
    try:
        manifest = read_manifest(root)
    except DamagedManifestError as error:
        if has_records:
            return None, error.fault
        raise
    if manifest is None and root.exists() and not has_records:
        # A first writer may have published since we looked.
        foreign = sorted(path.name for path in root.iterdir() if _is_foreign(path))
        if foreign and not (root / PRIVATE / "records").is_dir():
            raise InputError(
                f"{root} holds {some(foreign)} and no {MANIFEST}, so it is not a probe dataset. "
                "Give --output-root a new or empty folder."
            )
    return manifest, None


def _is_foreign(path: Path) -> bool:
    """Items and a report that have lost their manifest are still ours."""
    if is_clutter(path.name):
        return False
    if not path.is_dir():
        return True
    names = [name for name in os.listdir(path) if not is_clutter(name)]
    if path.name == REPORT_FOLDER:
        return not set(names) <= set(REPORT_FILES)
    return not all(map(_ITEM.fullmatch, names))


@contextmanager
def locked(root: Path) -> Iterator[None]:
    """A first run that fails with no item to keep takes away the folders that it made."""
    private = root / PRIVATE
    made = missing_folders(private)
    with holding(private / "lock"):
        try:
            remove_temporaries(private)
            yield
        except BaseException:
            if made and not (root / MANIFEST).exists() and not any(root.rglob("*.pt")):
                abandon(private, made)
            raise
