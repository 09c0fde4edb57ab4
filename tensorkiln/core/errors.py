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
