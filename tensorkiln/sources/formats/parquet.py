"""Parquet files that hold the pictures themselves, as Hugging Face's datasets do."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from tensorkiln.core.files.sources import SourceFile
from tensorkiln.core.fingerprint import stamp
from tensorkiln.core.wording import some
from tensorkiln.tables import TableError

_USUAL_NAMES = ("image", "video", "jpg", "jpeg", "png", "webp", "img", "image_bytes", "mp4")
# Threads ask for rows slightly out of turn, and the next shard's reader runs ahead.
_ROWS_KEPT, _CURSORS = 32, 4


class MediaColumn(NamedTuple):
    name: str
    has_paths: bool
    """Whether some rows may name a file and hold no bytes."""
    others: list[str]


def is_parquet(location: str) -> bool:
    return location.lower().endswith(".parquet")


def row_id(file: SourceFile, line: int) -> str:
    """For a row without one. A picture's `path` will not do: it is often null or repeated."""
    return f"{(file.below or file.path.name)[: -len('.parquet')]}/{line - 1}"


def media_column(path: Path, wanted: str | None = None) -> MediaColumn | None:
    """None where the file holds no pictures in that column, or in any."""
    columns = media_columns(path)
    usual = [name for name in columns if name.lower() in _USUAL_NAMES]
    names = [name for name in columns if name == wanted] if wanted else usual or list(columns)
    if len(names) > 1:
        problem = f"several columns hold pictures: {some(names)}. Choose one with --media-column."
        raise TableError(path, 0, problem)
    others = [name for name in columns if name not in names]
    return MediaColumn(names[0], columns[names[0]], others) if names else None


def media_columns(path: Path) -> dict[str, bool]:
    """Each, and whether it `has_paths`."""
    return _media_columns(path.absolute(), stamp(path))


@lru_cache(maxsize=1 << 16)
def _media_columns(path: Path, _: str | None) -> dict[str, bool]:
    from tensorkiln.tables.parquet import opened_parquet

    with opened_parquet(path) as parquet:
        found, groups = {}, list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        for number, leaf in enumerate(parquet.schema):
            if leaf.physical_type != "BYTE_ARRAY" or leaf.logical_type.type != "NONE":
                continue
            if leaf.path.lower() in _USUAL_NAMES:
                found[leaf.path] = False
            elif leaf.path.endswith(".bytes") and leaf.path.count(".") == 1:
                facts = (group.column(number).statistics for group in groups)
                whole = all(one and one.has_null_count and not one.null_count for one in facts)
                found[leaf.path.removesuffix(".bytes")] = not whole
        return found


def cell_bytes(cell: object) -> bytes | None:
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else None


def read_cell(path: Path, column: str, line: int) -> bytes | None:
    """Cheap for rows that are asked for in order. A column cannot be entered within a row group."""
    key = path, column, stamp(path)
    with _lock:
        behind = [one for one in _cursors if one.key == key and one.first <= line]
        cursor = max(behind, key=lambda one: one.first, default=None)
        if cursor:
            _cursors.remove(cursor)
        if not cursor or line > cursor.last:
            cursor = _Cursor(key, line)
        content = cursor.read(line)
        _cursors.append(cursor)
        return content


class _Cursor:
    """Streams through the row group that has this line."""

    def __init__(self, key: tuple[Path, str, str | None], line: int) -> None:
        self.key, self._kept = key, deque[bytes | None](maxlen=_ROWS_KEPT)
        self._cells = self._stream(line)
        bounds: tuple[int, int] = next(self._cells, (line - 1, line))
        self._read, self.last = bounds

    @property
    def first(self) -> int:
        return self._read - len(self._kept) + 1

    def read(self, line: int) -> bytes | None:
        while self._read < line:
            self._kept.append(cell_bytes(next(self._cells, None)))
            self._read += 1
        return self._kept[line - self.first]

    def _stream(self, line: int) -> Iterator[Any]:
        """The rows before the group and up to its end, and then its cells."""
        from tensorkiln.tables.parquet import opened_parquet

        with opened_parquet(self.key[0]) as parquet:
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            ends = [0, *accumulate(group.num_rows for group in groups)]
            group = bisect_right(ends, line - 1) - 1
            if group == parquet.num_row_groups:  # the file has become shorter
                return
            yield ends[group : group + 2]
            for batch in parquet.iter_batches(4, [group], [self.key[1]], use_threads=False):
                yield from batch.column(0).to_pylist()


_lock, _cursors = Lock(), deque[_Cursor](maxlen=_CURSORS)
