"""Changes that need a decision, and rows that cannot be stored."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from tensorkiln.core.errors import InputError
from tensorkiln.core.wording import MAX_LISTED_PROBLEMS, listing
from tensorkiln.store.settings import CacheSettings

_MIN_AUTO_REMOVED = 1000


class RebuildError(InputError):
    """The cache was made with another model or recipe."""

    def __init__(self, settings: CacheSettings, differences: list[str]) -> None:
        self.differences = differences
        super().__init__(
            listing(f"{settings.out} was made with another model or recipe:", differences)
            + "\nUse --rebuild to encode everything again (the old version stays readable "
            "until then), or undo the change, or choose another folder."
        )


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> Iterator[str]:
    for name in sorted(stored.keys() | wanted.keys()):
        old, new = stored.get(name), wanted.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from differences(old, new)
        elif old != new:
            yield f"{name}: was {_shown(old)}, is now {_shown(new)}"


def _shown(value: object) -> str:
    if isinstance(value, str) and re.fullmatch("[0-9a-f]{32,}", value):
        return value[:8]
    return "unset" if value is None else repr(value)


def require_few_removed(settings: CacheSettings, removed: pa.Table, published: int) -> None:
    limit = settings.max_removed
    if limit == "auto":
        limit = max(published // 4, _MIN_AUTO_REMOVED)
    if limit is None or len(removed) <= limit:
        return
    origins = sorted(removed["origin"].value_counts().to_pylist(), key=lambda one: -one["counts"])
    raise InputError(
        listing(
            f"This would remove {len(removed):,} of the {published:,} ids in {settings.out}, "
            f"and --max-removed is {limit:,}. They came from:",
            [f"{one['values'] or 'an unknown file'}: {one['counts']:,} ids" for one in origins],
        )
        + f"\nRestore those files, or set --max-removed to {len(removed)} to go ahead."
    )


def require_few_skipped(
    problems: list[str], max_skipped: int | None, full_list: Path | None = None
) -> None:
    if len(problems) <= (max_skipped or 0):
        return
    remedy = (
        "use --on-error skip to publish without them"
        if max_skipped is None
        else f"raise --max-skipped from {max_skipped:,}"
    )
    message = listing(f"{len(problems):,} of the inputs cannot be used:", problems)
    if full_list and len(problems) > MAX_LISTED_PROBLEMS:
        full_list.write_text("\n".join(problems) + "\n", "utf-8", "backslashreplace")
        message += f"\nAll are listed in {full_list}."
    raise InputError(f"{message}\nMend or remove them, or {remedy}. Finished work is kept.")
