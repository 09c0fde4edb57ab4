"""A published folder: where it may go, and how it is replaced in one step.

Beside `OUT` lies `.OUT.kiln/`, with the lock, the folder being built and remembered stamps.
Nothing in there is part of the release, and it can be deleted when no conversion runs.
"""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorkiln.checkpoints.record import RECORD, read_conversion
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.atomic import (
    abandon,
    missing_folders,
    remove,
    remove_temporaries,
    sync,
    temporary_path,
)
from tensorkiln.core.files.locks import holding, opened_lock, try_lock
from tensorkiln.core.wording import some

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def work_folder(out: Path) -> Path:
    return out.with_name(f".{out.name}.kiln")


def lock(out: Path) -> Path:
    return work_folder(out) / "lock"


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


@contextmanager
def writing(out: Path, *, keep_verdicts: bool) -> Iterator[None]:
    """Become the only writer. A first conversion that fails takes away the folders that it made."""
    made = missing_folders(work_folder(out))
    with holding(lock(out)):
        try:
            recover(out)
            yield
        except BaseException:
            if made and not keep_verdicts and not (work_folder(out) / "previous").exists():
                abandon(work_folder(out), made)
            raise


def recover(out: Path) -> None:
    """Undo what a killed conversion left. The caller holds the lock."""
    previous = work_folder(out) / "previous"
    if previous.exists():
        previous.rename(temporary_path(work_folder(out)) if out.exists() else out)
    remove_temporaries(work_folder(out))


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
        previous = out.rename(work_folder(out) / "previous")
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
