"""JSON Lines and JSON arrays as rows with columns."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorkiln.tables import limits
from tensorkiln.tables.json_values import Array, line_values
from tensorkiln.tables.records import (
    ABSENT,
    BadRow,
    Column,
    Item,
    Record,
    TableError,
    near_misses,
    plain,
)
from tensorkiln.tables.text import TextFile

_MAX_REMEMBERED_LAYOUTS = 1_000


def read_json(source: TextFile, columns: Sequence[Column]) -> Iterator[Item]:
    """The content decides between lines and an array: the two suffixes are often swapped."""
    start = source.file.read(1 << 16).lstrip()
    if start.startswith("["):
        source.file.seek(0)
        elements = Array(source.path, source.file).elements()
        required = [column.names[0] for column in columns if column.required]
        if len(required) == 1:  # a bare string can only be that column
            elements = (
                (line, ((required[0], row),) if type(row) is str else row) for line, row in elements
            )
        yield from _records(elements, columns, source.path)
        return
    if re.match(r"\{[ \t]*[\r\n]\s*\"", start):
        raise TableError(
            source.path,
            0,
            "a JSON object here spans several lines. Write an array of objects, or one "
            "object a line (`jq -c`).",
        )
    yield from _records(line_values(source), columns, source.path)


def _records(
    rows: Iterator[tuple[int, object]], columns: Sequence[Column], path: Path
) -> Iterator[Item]:
    """JSON has no header. The first rows stand in, so a wrong name is one problem, not many."""
    header: dict[str, None] = {}
    items = _matched(rows, columns, path, header)
    first: list[Item] = []
    try:
        for item in items:
            first.append(item)
            if isinstance(item, Record) or len(first) == limits.MAX_TITLE_LINES:
                break
    except TableError:
        yield from first
        raise
    for column in columns:
        if header and column.required and not column.matches(list(header)):
            raise column.missing(list(header), path, 0)
    yield from near_misses(columns, list(header))
    yield from first
    yield from items


def _matched(
    rows: Iterator[tuple[int, object]], columns: Sequence[Column], path: Path, seen: dict[str, None]
) -> Iterator[Item]:
    """Adds the keys that it meets to `seen`."""
    layouts: dict[tuple[str, ...], list[int | None] | str] = {}
    chosen: dict[Column, str] = {}
    for line, row in rows:
        if type(row) is not tuple:
            problem = 'the row is not a JSON object. Write it as {"column": value, ...}.'
            yield row if isinstance(row, BadRow) else BadRow(line, problem)
            continue
        keys, values = zip(*row, strict=True) if row else ((), ())
        if (layout := layouts.get(keys)) is None:
            layout = _layout(keys, columns, chosen, path, line)
            if len(layouts) < _MAX_REMEMBERED_LAYOUTS:
                layouts[keys] = layout
                seen.update(dict.fromkeys(keys))
        if isinstance(layout, str):
            yield BadRow(line, layout)
        else:
            yield Record(line, [ABSENT if at is None else values[at] for at in layout])


def _layout(
    keys: Sequence[str], columns: Sequence[Column], chosen: dict[Column, str], path: Path, line: int
) -> list[int | None] | str:
    """The columns' positions in rows with these keys, or the problem with such rows."""
    positions = [column.find(keys, path, line) for column in columns]
    for column, at in zip(columns, positions, strict=True):
        if at is not None:
            # A column keeps one name, or an error message under `text` would pass for a row.
            name = chosen.setdefault(column, keys[at])
            if plain(name) != plain(keys[at]):
                return f"the row has {keys[at]!r} where earlier rows have {name!r}. Use one name."
        elif column.required:
            return f"the row has no {column}. Add it, or remove the row."
    return positions
