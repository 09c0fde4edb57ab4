"""Errors that are written for the user: each names the place and the remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

_OS_REMEDIES = {
    errno.ENOSPC: "Free some space and run again; finished work is kept.",
    errno.EDQUOT: "Free some of your quota and run again; finished work is kept.",
    errno.EFBIG: "Raise the limit on file size and run again; finished work is kept.",
    errno.EROFS: "Choose a folder that you can write to.",
    errno.EACCES: "Check its permissions, or choose another path.",
    errno.EPERM: "Check its permissions, or choose another path.",
}


class KilnError(Exception):
    """The work or a check failed."""

    exit_status = 1


class InputError(KilnError, ValueError):
    """The input or the usage is wrong."""

    exit_status = 2


@contextmanager
def explained_os_errors() -> Iterator[None]:
    """Turn a full disk, a read-only folder and the like into a `KilnError` with its remedy."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        place = f"{error.filename}: " if error.filename else ""
        remedy = _OS_REMEDIES.get(error.errno, "")
        raise KilnError(f"{place}{error.strerror}. {remedy}".strip()) from error


@contextmanager
def explained_missing_packages() -> Iterator[None]:
    """An install for the readers alone lacks most of what the commands need."""
    try:
        yield
    except ImportError as error:
        cause = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        name = (cause.name or "") if isinstance(cause, ModuleNotFoundError) else ""
        if not name or "." in name:  # a package that is there and broken, or a fault of ours
            raise
        raise InputError(
            f"This command needs the Python package {name}, which is not installed. Install "
            "tensorkiln again without --no-deps: pip install path/to/tensorkiln."
        ) from error
