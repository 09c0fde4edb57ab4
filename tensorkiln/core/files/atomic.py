"""Writing under a temporary name, then one durable rename."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorkiln.core.errors import KilnError
from tensorkiln.core.wording import readable_bytes

TEMPORARY_SUFFIX = ".kiln-tmp"


def temporary_path(folder: Path) -> Path:
    """An unused name. Unlike `tempfile`, whatever is created under it follows the umask."""
    return folder / f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}"


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_temporaries(folder: Path) -> None:
    """Delete what killed writers left. Only for a caller that holds the folder's lock alone."""
    for path in folder.glob(f".*{TEMPORARY_SUFFIX}"):
        remove(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit(temporary: Path, final: Path) -> None:
    """Give a finished file its name, so that a power cut leaves the old file or the new."""
    sync(temporary)
    temporary.replace(final)
    sync(final.parent)


@contextmanager
def replacing(final: Path, staging: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, which becomes the file `final` if the block ends well."""
    temporary = temporary_path(staging or final.parent)
    try:
        yield temporary
        commit(temporary, final)
    except OSError as error:
        if error.filename in (None, str(temporary)):
            error.filename = str(final)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_json(final: Path, value: object, staging: Path | None = None) -> None:
    with replacing(final, staging) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n")


def follow_umask(path: Path) -> None:
    """Give a file the mode of any new file: safetensors creates its files as 0600."""
    probe = temporary_path(path.parent)
    probe.touch()
    try:
        shutil.copymode(probe, path)
    finally:
        probe.unlink()


def require_space(folder: Path, needed_bytes: int) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free_bytes = shutil.disk_usage(existing).free
    if needed_bytes > free_bytes:
        raise KilnError(
            f"{folder}: this needs {readable_bytes(needed_bytes)}, and only "
            f"{readable_bytes(free_bytes)} is free. Free some space or choose another folder."
        )


def missing_folders(folder: Path) -> list[Path]:
    """What making this folder would make, innermost first."""
    return [path for path in (folder, *folder.parents) if not path.exists()]


def abandon(private: Path, made: list[Path]) -> None:
    """After a failed first run, remove its private folder and the empty ones that it `made`."""
    with suppress(OSError):  # the first error matters more, and another writer may be in them
        # Renamed first, so that a waiting writer finds either all of it or none.
        remove(private.rename(temporary_path(private.parent)))
        for folder in made:
            if folder != private:
                folder.rmdir()
