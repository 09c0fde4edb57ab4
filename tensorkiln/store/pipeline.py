"""What a pipeline hands to the store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from tensorkiln.core.records import Json

if TYPE_CHECKING:
    import pyarrow as pa
    from torch import Tensor

    from tensorkiln.core.checks import Check
    from tensorkiln.core.fingerprint import Digests, Stamps
    from tensorkiln.core.progress import Advance
    from tensorkiln.store.rows import Layout, Refusal, Row


@dataclass(frozen=True)
class Memory:
    """What earlier plans left, to spare a survey work."""

    job: Json
    """The last plan's job, or nothing. It holds the commit that a hub model is pinned to."""
    digests: Digests
    scratch: Path
    """A folder for the pipeline's own records."""
    writable: bool
    """False in a dry run."""


@dataclass(frozen=True)
class Survey:
    """What the sources and the model call for."""

    identity: Json
    """Everything that decides a tensor, other than its row's content."""
    job: Json
    """What a worker needs to load the encoder. Recorded, but no part of the identity."""
    layout: Layout
    rows: pa.Table
    """In `SOURCE_COLUMNS`, with unique ids."""
    measure: Callable[[pa.Table], Sequence[tuple[int, str | None] | Refusal]]
    """The length and info of each of these rows. Called once, for content never seen before."""
    order: Literal["length", "source"] = "length"
    """Which rows are best encoded together."""
    skipped: list[str] = field(default_factory=list)
    """Rows that the pipeline left out, each as its place and its problem."""
    counts: dict[str, int] = field(default_factory=dict)
    """The pipeline's own figures, for the result."""
    refuse_early: bool = True
    """False where encoding finds bad rows too: the run goes on, and lists them at the end."""


class Encoder(Protocol):
    record: Json
    """Device, compute dtype, library versions: written into each shard."""
    loaded_at: float
    """The `time.time()` at which the weights were in place."""

    def prepare(self, rows: Sequence[Row]) -> Any:
        """Work that needs no model. It runs in a thread, ahead of `encode`, and may be dropped."""

    def encode(self, prepared: Any, advance: Advance) -> Sequence[Tensor | Refusal]:
        """A CPU tensor of the stored dtype for each row. `advance` counts rows."""

    def check(self, row: Row, tensor: Tensor) -> Check | None:
        """Compare one row's tensor with the plain forward pass. None if it is empty."""


@dataclass(frozen=True)
class Pipeline:
    name: str
    noun: str
    """What its rows are called: the name of their count in a result."""
    stamps: Callable[[Any], Stamps]
    """Settings -> the stamp of each source file. Sensors call it at every tick."""
    survey: Callable[[Any, Memory], Survey]
    """Settings -> what is wanted. Loads no weights."""
    load_encoder: Callable[[Json, Any, Sequence[Row]], Encoder]
    """The job, the settings, and a few rows to prove itself on (the longest last)."""


@dataclass(frozen=True)
class Preview:
    """A few rows of a plan, for people to look at."""

    rows: list[Json]
    contact_sheet: bytes | None = None
    """A PNG."""
