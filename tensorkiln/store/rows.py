"""The store's vocabulary: rows, their columns, and their tensors' layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from tensorkiln.core.headers import DTYPES

TEXT = pa.large_string()
FILE_NAME = pa.dictionary(pa.int32(), TEXT)  # many rows share one
SOURCE_COLUMNS = pa.schema(
    {
        "id": TEXT,
        "key": TEXT,  # digest of the content; with the identity, it decides the tensor
        "source": TEXT,  # the text, or the media file's path
        "origin": TEXT,  # the file that listed the row
    }
)
STORED_SOURCE_COLUMNS = SOURCE_COLUMNS.set(3, pa.field("origin", FILE_NAME))
MEASURE_COLUMNS = pa.schema({"length": pa.int64(), "info": TEXT})
PLACE_COLUMNS = pa.schema({"file": FILE_NAME, "offset": pa.int64(), "checksum": pa.uint64()})

_ROWS_AT_ONCE = 65_536


@dataclass(frozen=True)
class Layout:
    """What all tensors of a cache share. Each is `[length, width]`, or `[width]` if pooled."""

    dtype: str
    width: int
    pooled: bool = False

    @property
    def token_bytes(self) -> int:
        return self.width * DTYPES[self.dtype].item_bytes

    def shape(self, length: int) -> tuple[int, ...]:
        return (self.width,) if self.pooled else (length, self.width)


@dataclass(frozen=True)
class Row:
    """A row as an encoder sees it."""

    id: str
    key: str
    source: str
    length: int
    info: str | None
    """A JSON object of the pipeline's own facts about the row."""


@dataclass(frozen=True)
class Refusal:
    """In place of a measure or a tensor: this row's content is unusable, and why."""

    reason: str


def text_key(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())


def checksum(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data)


def values(column: pa.ChunkedArray) -> Iterator[Any]:
    """A column as Python objects, never all in memory at once."""
    for start in range(0, len(column), _ROWS_AT_ONCE):
        part = column.slice(start, _ROWS_AT_ONCE)
        yield from (part.cast(TEXT) if part.type == FILE_NAME else part).to_pylist()


def numbers(column: pa.ChunkedArray | pa.Array, missing: int = -1) -> NDArray[np.int64]:
    return np.asarray(column.fill_null(missing)).astype(np.int64)


def positions(wanted: pa.Table, among: pa.Table, column: str) -> pa.ChunkedArray:
    """For each wanted row, the first row of `among` that equals it in `column`, or null."""
    import pyarrow.compute as pc

    return pc.index_in(wanted[column], value_set=among[column])


def same_rows(wanted: pa.Table, among: pa.Table, *columns: str) -> pa.ChunkedArray:
    """Like `positions`, by id and these columns. The wanted ids are unique."""
    import pyarrow.compute as pc

    owners = positions(among, wanted, "id")
    equal = np.ones(len(among), bool)
    for name in columns:
        equal &= np.array(pc.equal(among[name], wanted[name].take(owners)).fill_null(False))
    first = np.full(len(wanted), len(among))
    np.minimum.at(first, numbers(owners)[equal], np.flatnonzero(equal))
    return pa.chunked_array([pa.array(first, mask=first == len(among))])


def table_of(records: list[dict[str, Any]], schema: pa.Schema) -> pa.Table:
    """`Table.from_pylist`, which makes no dictionary of large strings before pyarrow 25."""
    columns = {}
    for field in schema:
        named = field.type == FILE_NAME
        cells = pa.array([one.get(field.name) for one in records], TEXT if named else field.type)
        columns[field.name] = cells.dictionary_encode() if named else cells
    return pa.table(columns, schema)
