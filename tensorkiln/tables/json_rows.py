"""JSON Lines and JSON arrays as rows with columns."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorkiln.tables import limits
from tensorkiln.tables.json_values import Stream, line_values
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
_UNNEST = (
    "If one object holds all the rows, make an array of them: `jq .rows` takes the list under the "
    "key rows, and `jq 'to_entries | map({id: .key, prompt: .value})'` takes keys as ids."
)


def read_json(source: TextFile, columns: Sequence[Column]) -> Iterator[Item]:
    """The content decides between lines and an array: the two suffixes are often swapped."""
    start = source.file.read(1 << 16).lstrip()
    if start.startswith("["):
        source.file.seek(0)
        elements = _elements(source)
        required = [column.names[0] for column in columns if column.required]
        if len(required) == 1:  # a bare string can only be that column
            elements = (
                (line, ((required[0], row),) if type(row) is str else row) for line, row in elements
            )
        yield from _records(elements, columns, source.path)
        return
    if re.match(r"\{[ \t]*[\r\n]\s*\"", start):
        problem = "a JSON object here spans several lines. If each is a row, run `jq -s .` on it."
        raise TableError(source.path, 0, f"{problem} {_UNNEST}")
    try:
        yield from _records(line_values(source), columns, source.path)
    except TableError as error:
        if error.line == 1 and error.problem == limits.too_long(source.path, 1).problem:
            raise TableError(source.path, 1, f"{error.problem} {_UNNEST}") from None
        raise


def _elements(source: TextFile) -> Iterator[tuple[int, object]]:
    stream = Stream(source.path, source.file)
    yield from stream.elements()
    stream.require_end("array")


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
            remedy = ""
            if len(first) == 1 and column.option:
                remedy = f"If the file is a single row, use {column.option}. {_UNNEST}"
            raise column.missing(list(header), path, 0, remedy)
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
            return f"the row has no {column}. Add it, or remove the row.{column.hint}"
    return positions
