"""A published folder: its record, and how it is replaced in one step.

Beside `OUT` lies `.OUT.kiln/`, with the lock, the folder being built and remembered stamps.
Nothing in there is part of the release, and it can be deleted when no conversion runs.
"""

import ctypes
import errno
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorkiln.core.atomic import remove, remove_temporaries, sync, temporary_path
from tensorkiln.core.errors import InputError
from tensorkiln.core.formats import require_known_format
from tensorkiln.core.locks import opened_lock, try_lock
from tensorkiln.core.wording import some

RECORD = "conversion.json"
FORMAT = "tensorkiln-conversion"
FORMAT_VERSION = 1
_FIELDS = {"source", "epoch", "weights", "dtype", "shards", "bytes", "verify", "files", "checks"}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

Record = dict[str, Any]


def workshop(out: Path) -> Path:
    return out.with_name(f".{out.name}.kiln")


def lock(out: Path) -> Path:
    return workshop(out) / "lock"


def read_conversion(out: Path) -> Record | None:
    """None where nothing is published. A folder that is not ours is refused."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return None
    try:
        record = json.loads((out / RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        record = None
    if isinstance(record, dict) and record.get("format") == FORMAT:
        require_known_format(out / RECORD, record.get("format_version"), FORMAT_VERSION)
        if record.keys() >= _FIELDS:
            return record
    raise InputError(
        f"{out} exists and has no readable {RECORD} of ours, so it is left alone. "
        "Choose another --out-dir, or move it away."
    )


def require_replaceable(out: Path) -> None:
    if os.path.ismount(out):
        raise InputError(f"{out} is a mount point, which cannot be renamed. Use a folder in it.")
    if (record := read_conversion(out)) is None:
        return
    if foreign := sorted({path.name for path in out.iterdir()} - {RECORD, *record["files"]}):
        raise InputError(
            f"{out} would be replaced, but it holds {some(foreign)}, which tensorkiln did not "
            "write. Move that away, or choose another --out-dir."
        )


def recover(out: Path) -> None:
    """Undo what a killed conversion left. The caller holds the lock."""
    previous = workshop(out) / "previous"
    if previous.exists():
        previous.rename(temporary_path(workshop(out)) if out.exists() else out)
    remove_temporaries(workshop(out))


def tidy(out: Path) -> None:
    """`recover`, for a caller with nothing to write: it neither waits nor needs write access."""
    with suppress(OSError), opened_lock(lock(out)) as descriptor:
        if try_lock(descriptor):
            recover(out)


def publish(built: Path, out: Path) -> None:
    for path in (*built.iterdir(), built):
        sync(path)
    require_replaceable(out)
    if not out.exists():
        built.rename(out)
    elif not _exchange(built, out):
        # Between these two renames there is no `out`; `recover` brings the old one back.
        previous = out.rename(workshop(out) / "previous")
        built.rename(out)
        previous.rename(built)
    sync(out.parent)
    remove(built)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders atomically. False where that cannot be done, as on NFS or macOS."""
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is None:
        return False
    if rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code), str(other))
