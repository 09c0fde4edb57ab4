"""Whether an artifact is up to date, and if not, why and what to do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from tensorkiln.core.errors import KilnError, explained_os_errors

State = Literal["fresh", "missing", "stale", "blocked"]
"""Blocked: a backfill would fail until the user fixes an input."""


@dataclass(frozen=True)
class Status:
    state: State
    reasons: list[str] = field(default_factory=list)
    remedy: str | None = None
    counts: dict[str, Any] = field(default_factory=dict)


def status_or_blocked(find: Callable[[], Status]) -> Status:
    try:
        with explained_os_errors():
            return find()
    except KilnError as error:
        return Status("blocked", [str(error)])
