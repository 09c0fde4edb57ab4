"""The pieces that messages are made of."""

import difflib
from collections.abc import Iterable, Sequence

MAX_LISTED_PROBLEMS = 20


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


class Examples:
    """`some` of names that may be too many to keep."""

    def __init__(self) -> None:
        self._first: list[str] = []
        self._count = 0

    def add(self, name: str) -> None:
        self._count += 1
        if self._count <= MAX_LISTED_PROBLEMS:
            self._first.append(name)

    def __len__(self) -> int:
        return self._count

    def __str__(self) -> str:
        more = self._count - len(self._first)
        return some(self._first, len(self._first)) + f" and {more:,} more" * (more > 0)


def left_out_warnings(inputs: Sequence[str]) -> list[str]:
    return [listing(f"{len(inputs):,} of the inputs are left out:", inputs)] if inputs else []


def readable_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def counted(count: int, plural: str) -> str:
    """Such as "1 shard" or "1,200 shards"."""
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def first_line(error: BaseException) -> str:
    """A library's error, short enough to stand inside a sentence."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def suggestion(given: object, valid: Iterable[str]) -> str:
    """A sentence to append that names the nearest valid spelling, if one is near."""
    spellings = {name.lower(): name for name in valid}
    nearest = difflib.get_close_matches(str(given).lower(), spellings, n=1, cutoff=0.5)
    return f" Did you mean {spellings[nearest[0]]}?" if nearest else ""
