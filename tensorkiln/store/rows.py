"""The store's vocabulary: rows, their columns, and their tensors' layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

TEXT = pa.large_string()
SOURCE_COLUMNS = pa.schema(
    {
        "id": TEXT,
        "key": TEXT,  # digest of the content; with the identity, it decides the tensor
        "source": TEXT,  # the text, or the media file's path
        "origin": TEXT,  # the file that listed the row
    }
)
MEASURE_COLUMNS = pa.schema({"length": pa.int64(), "info": TEXT})
PLACE_COLUMNS = pa.schema({"file": TEXT, "offset": pa.int64(), "checksum": pa.uint64()})

_ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_ROWS_AT_ONCE = 65_536


@dataclass(frozen=True)
class Layout:
    """What all tensors of a cache share. Each is `[length, width]`, or `[width]` if pooled."""

    dtype: str
    width: int
    pooled: bool = False

    @property
    def token_bytes(self) -> int:
        return self.width * _ITEM_BYTES[self.dtype]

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
        yield from column.slice(start, _ROWS_AT_ONCE).to_pylist()


def numbers(column: pa.ChunkedArray | pa.Array, missing: int = -1) -> NDArray[np.int64]:
    return np.asarray(column.fill_null(missing)).astype(np.int64)


def positions(wanted: pa.Table, among: pa.Table, *columns: str) -> pa.ChunkedArray:
    """For each wanted row, the first row of `among` that equals it in `columns`, or null."""
    import pyarrow.compute as pc

    def joined(table: pa.Table) -> pa.ChunkedArray:
        if len(columns) == 1:
            return table[columns[0]]
        parts = (table[name].cast(TEXT) for name in columns)
        return pc.binary_join_element_wise(*parts, pa.scalar(" ", TEXT))

    return pc.index_in(joined(wanted), value_set=joined(among))
