"""Parquet. Only the wanted columns are read, so a dataset's images stay on the disk."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tensorkiln.core.wording import first_line
from tensorkiln.tables import limits
from tensorkiln.tables.records import ABSENT, Column, Item, Record, TableError, locate, near_misses
from tensorkiln.tables.text import refuse_stranger

_BATCH_ROWS = 256


def read_parquet(path: Path, columns: Sequence[Column]) -> Iterator[Item]:
    with path.open("rb") as file:
        if not (head := file.read(1024)).startswith(b"PAR1"):
            refuse_stranger(path, head)
        try:
            parquet = pq.ParquetFile(file, buffer_size=1 << 20, page_checksum_verification=True)
            yield from _records(parquet, path, columns)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            reason = first_line(error)
            problem = f"this is not a complete Parquet file ({reason}). Copy or write it again."
            raise TableError(path, 0, problem) from error


def _records(parquet: pq.ParquetFile, path: Path, columns: Sequence[Column]) -> Iterator[Item]:
    header = parquet.schema_arrow.names
    yield from near_misses(columns, header)
    names = [None if at is None else header[at] for at in locate(columns, header, path, 0)]
    wanted = list(dict.fromkeys(name for name in names if name is not None))
    declared_bytes = _declared_bytes(parquet.metadata, wanted)
    limits.require_plausible_size(path, declared_bytes)
    # A file that packs this well may repeat one huge value on every row.
    batch_rows = 4 if declared_bytes > 15 * path.stat().st_size else _BATCH_ROWS
    line = unpacked_bytes = 0
    for batch in parquet.iter_batches(batch_rows, columns=wanted, use_threads=False):
        unpacked_bytes += batch.nbytes  # repeated values are declared only once
        limits.require_plausible_size(path, unpacked_bytes)
        cells = [
            [ABSENT] * len(batch) if name is None else batch[name].to_pylist() for name in names
        ]
        for values in zip(*cells, strict=True):
            line += 1
            if any(type(v) is str and len(v) > limits.MAX_ROW_CHARACTERS for v in values):
                raise limits.too_long(path, line)
            yield Record(line, list(values))


def _declared_bytes(metadata: pq.FileMetaData, names: list[str]) -> int:
    groups = (metadata.row_group(index) for index in range(metadata.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    return sum(
        chunk.total_uncompressed_size
        for chunk in chunks
        if chunk.path_in_schema in names or chunk.path_in_schema.partition(".")[0] in names
    )
