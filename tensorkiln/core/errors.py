"""Errors that are written for the user: each names the place and the remedy."""

import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

MAX_LISTED_PROBLEMS = 20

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


def listing(headline: str, problems: Sequence[str]) -> str:
    """A headline, then the first problems, one a line."""
    lines = [f"  {problem}" for problem in problems[:MAX_LISTED_PROBLEMS]]
    if len(problems) > MAX_LISTED_PROBLEMS:
        lines.append(f"  and {len(problems) - MAX_LISTED_PROBLEMS:,} more")
    return "\n".join([headline, *lines])


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names for use inside a sentence, quoted so that odd ones stay readable."""
    every = list(names)
    shown = ", ".join(repr(name) for name in every[:most])
    return shown if len(every) <= most else f"{shown} and {len(every) - most:,} more"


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
