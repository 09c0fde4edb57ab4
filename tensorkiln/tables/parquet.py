"""Parquet. Only the wanted columns are read, so a dataset's images stay on the disk."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tensorkiln.core.files.signatures import HEAD_BYTES
from tensorkiln.core.wording import first_line
from tensorkiln.tables import limits
from tensorkiln.tables.records import ABSENT, Column, Item, Record, TableError, locate, near_misses
from tensorkiln.tables.text import refuse_other_format

_BATCH_ROWS, _BATCH_BYTES = 256, 16 << 20


def read_parquet(path: Path, columns: Sequence[Column]) -> Iterator[Item]:
    with opened_parquet(path) as parquet:
        yield from _records(parquet, path, columns)


@contextmanager
def opened_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    with path.open("rb") as file:
        if not (head := file.read(HEAD_BYTES)).startswith(b"PAR1"):
            refuse_other_format(path, head)
        try:
            yield pq.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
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
    batch_rows = min(
        batch_rows, 1 + _BATCH_BYTES * parquet.metadata.num_rows // (declared_bytes + 1)
    )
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
