"""Whether an artifact is up to date, and if not, why and what to do."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Status:
    state: Literal["fresh", "missing", "stale", "blocked"]
    """Blocked: a backfill would fail, until the user mends an input or takes a decision."""
    reasons: list[str] = field(default_factory=list)
    remedy: str | None = None
    counts: dict[str, Any] = field(default_factory=dict)
