"""All that a pipeline gives the store."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from tensorkiln.store.format.rows import Identity, Row, Setup, TensorType

if TYPE_CHECKING:
    from pathlib import Path

    from torch import Tensor

    from tensorkiln.core.checks import Check
    from tensorkiln.core.fingerprint import Digests, Stamps
    from tensorkiln.core.progress import Advance
    from tensorkiln.core.sorting import Sorter
    from tensorkiln.store.settings import CacheSettings

READING_RULES = 2
"""Raise it when the same files come to be read otherwise, so that each cache reads them again."""


@dataclass(frozen=True)
class Pipeline:
    name: str
    noun: str
    """What its rows are called: the name of their count in a result."""
    section: str
    """Of the project file."""
    subject: str
    """Its first assets are `<subject>_files` and `<subject>_table`."""
    settings: type[CacheSettings]
    stamps: Callable[[Any], Stamps]
    """Settings -> the stamp of each source file. Sensors call it at every tick."""
    inspect: Callable[[Any, Setup, Digests], Inputs]
    """The settings, the last setup (which pins a hub model) and known digests. Loads no weights."""
    load_encoder: Callable[[Any, Any, Sequence[Row]], Encoder]
    """The setup, the settings, and a few rows for its trial (the longest last)."""
    preview: Callable[[Sequence[Row]], Preview] = lambda _: Preview([])
    summarise: Callable[[Iterable[Row]], Summary] | None = None
    """For a dry run and the UI. It costs a pass over all rows."""
    show_decoded: Callable[[Path, Setup, Sequence[Row]], bytes] | None = None
    """A PNG of what some of a published cache's rows decode to."""


@dataclass(frozen=True)
class Inputs:
    """What the sources and the model call for."""

    identity: Identity
    setup: Setup
    tensors: Sequence[TensorType]
    sources: Sources
    measure: Callable[[Sorter[Row]], Iterable[Measure | BadInput]]
    """One for each of these rows. Called once, for content that is not stored."""
    order: Literal["length", "source"] = "length"
    """Which rows are best encoded together."""
    refuse_early: bool = True
    """False where encoding finds bad rows too: the run goes on, and lists them at the end."""


class Encoder(Protocol):
    record: dict[str, Any]
    """Device, compute dtype, library versions: written into each shard."""
    loaded_at: float
    """The `time.time()` at which the weights were in place."""

    def prepare(self, rows: Sequence[Row]) -> Any:
        """Work that needs no model. It runs in a thread, ahead of `encode`, and may be dropped.

        If the result has a `close`, that is called when it is dropped.
        """

    def encode(
        self, prepared: Any, advance: Advance
    ) -> Sequence[Tensor | Mapping[str, Tensor] | BadInput]:
        """Each row's CPU tensors by name, or its only one. `advance` counts rows.

        A list, or what `compute.queued.when_ready` gives: another thread may then be the first to
        use it, while the next `encode` runs.
        """

    def check(self, row: Row, encoded: Any) -> Check | None:
        """Compare what `encode` gave for one row with the plain pass. None if that pass made it."""


class Sources(Protocol):
    """Files of items. The store keeps the items, so only a changed file is read again.

    A group is the items that bear on each other, such as a prompt and its override. Items and notes
    are JSON. `AllRows` serves a pipeline that lists everything at once.
    """

    rules: str
    """Changes whenever the same files would give other items."""
    stamps: dict[str, str | None]
    """By file. `read` sets None for one that is to be read again next time."""
    busy: set[str]
    """Files that are being written. They keep the items that they had, and `read` gives none."""
    notes: dict[str, Any]
    """What holds for a file as a whole. `read` sets it, and the store restores the others'."""

    def in_turn(self, files: list[str]) -> Iterable[str]:
        """These files, which are about to be read. The later ones may be fetched meanwhile."""

    def read(self, file: str) -> Iterator[tuple[str, Any]]:
        """Each item, after its group."""

    def group_of(self, id: str) -> str: ...

    def rows(self, items: list[tuple[str, Any]]) -> list[Row]:
        """The rows of one group, given each of its items after its file."""

    def conclude(self, rows: int) -> SourceReport:
        """Called last, with the count of all rows. It raises if the sources cannot be used."""


@dataclass(frozen=True)
class SourceReport:
    skipped: list[str] = field(default_factory=list)
    """Inputs that were left out, each as its place and its problem."""
    unread: list[str] = field(default_factory=list)
    """Skipped files and folders whose ids are unknown. Pruning spares their rows."""
    origins: Iterable[str] = ()
    """The files that were read."""
    retry: list[str] = field(default_factory=list)
    """Ids whose group has a problem, and so is looked at by the next plan too."""
    counts: dict[str, int] = field(default_factory=dict)
    """The pipeline's own figures, for the result."""


class AllRows:
    """`Sources` for rows that are all in memory, with unique ids."""

    rules = ""

    def __init__(
        self, rows: Sequence[Row], skipped: Iterable[str] = (), unread: Iterable[str] = ()
    ) -> None:
        self.stamps: dict[str, str | None] = {"": None}
        self.busy: set[str] = set()
        self.notes: dict[str, Any] = {}
        self._rows = rows
        self._report = SourceReport([*skipped], [*unread], {row.origin or "" for row in rows})

    def in_turn(self, files: list[str]) -> Iterable[str]:
        return files

    def read(self, file: str) -> Iterator[tuple[str, Any]]:
        return ((row.id, [row.id, row.key, row.source, row.origin]) for row in self._rows)

    def group_of(self, id: str) -> str:
        return id

    def rows(self, items: list[tuple[str, Any]]) -> list[Row]:
        return [Row(id, key, source, origin=origin) for _, (id, key, source, origin) in items]

    def conclude(self, rows: int) -> SourceReport:
        return self._report


class Measure(NamedTuple):
    """The fields of a `Row` that its content decides."""

    length: int
    info: str | None = None
    sizes: dict[str, int] | None = None


@dataclass(frozen=True)
class BadInput:
    """In place of a measure or a tensor: this row's content is unusable, and why."""

    reason: str


@dataclass(frozen=True)
class Preview:
    """A few rows of a plan, for people to look at."""

    rows: list[dict[str, object]]
    contact_sheet: bytes | None = None
    """A PNG."""


@dataclass(frozen=True)
class Summary:
    """How a plan's rows fall into groups."""

    title: str
    table: list[dict[str, object]]
    """A record's first value is its group's name, and the second its count."""
    sentences: list[str]
    figures: dict[str, object]
    """The same, for `--json`."""
