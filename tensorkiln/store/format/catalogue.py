"""A version's catalogue: its rows by id, and what they add up to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import pyarrow as pa

from tensorkiln.core.fingerprint import digest_json
from tensorkiln.store.format.rows import Row, Spec, text_hash


class ShardUse(NamedTuple):
    """A shard's unit and size, and what one version uses of it."""

    unit: int
    file_bytes: int
    rows: int = 0
    tokens: int = 0


_UNUSED = ShardUse(0, 0)


@dataclass
class Totals:
    rows: int = 0
    tokens: int = 0
    bytes: int = 0
    truncated: int = 0
    content: int = 0
    """A digest of the ids and their keys."""
    no_assistant: int = 0

    def stored(self) -> dict[str, int]:
        """A cache of anything but conversations stays readable by earlier releases."""
        return {name: n for name, n in vars(self).items() if n or name != "no_assistant"}


class Catalogue(Protocol):
    version: str
    spec: Spec

    @property
    def files(self) -> Mapping[str, int]:
        """Shard -> its size. "" stands for rows whose shard is not known."""

    @property
    def shards(self) -> Mapping[str, ShardUse]: ...

    @property
    def totals(self) -> Totals: ...

    def __len__(self) -> int: ...

    def get(self, id: str) -> Row | None: ...

    def rows(self, prefix: str = "") -> Iterator[Row]:
        """Those whose id starts with this, in order."""

    def ids(self) -> Iterator[str]: ...

    def id_of(self, source: str) -> str | None: ...

    def columns(self) -> pa.Table:
        """The `id`, `length` and `unit` of every row, in order."""


class Tally:
    """Follows rows in and out of a version. Its digests are sums, so a change costs its size."""

    def __init__(self, spec: Spec, base: Catalogue | None = None) -> None:
        self.spec = spec
        self.totals = replace(base.totals) if base else Totals()
        self.shards = dict(base.shards) if base else {}
        self._digest = int(base.version if base else digest_json(spec.identity)[:16], 16)

    @property
    def version(self) -> str:
        """The same rows in the same places have the same name, so undoing an edit goes back."""
        return f"{self._digest % 2**64:016x}"

    def count(self, row: Row, sign: int = 1, file_bytes: int = 0) -> None:
        totals, content = self.totals, text_hash(f"{row.key} {row.id}")
        totals.rows += sign
        totals.tokens += sign * row.length
        totals.bytes += sign * self.spec.row_bytes(row)
        totals.truncated += sign * ('"truncated"' in (row.info or ""))
        totals.no_assistant += sign * ('"no_assistant"' in (row.info or ""))
        totals.content = (totals.content + sign * content) % 2**64
        places = "".join([f" {offset} {checksum}" for offset, checksum in row.places])
        self._digest += sign * text_hash(f"{content} {row.file}{places}\n{row.source}")
        _, size, rows, tokens = self.shards.pop(row.file, _UNUSED)
        if rows + sign:
            size = size or file_bytes
            self.shards[row.file] = ShardUse(
                row.unit, size, rows + sign, tokens + sign * row.length
            )
