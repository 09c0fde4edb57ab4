"""JSON Lines, and a JSON array read one element at a time."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from tensorkiln.tables import limits
from tensorkiln.tables.records import ABSENT, BadRow, Column, Item, Record, TableError, plain
from tensorkiln.tables.text import TextFile

# An object arrives as a tuple of pairs, so that a repeated key is seen and not overwritten.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)
_SPACE = re.compile(r"[ \t\r\n]*")
_CHUNK_CHARACTERS = 1 << 16
_MAX_REMEMBERED_LAYOUTS = 1_000
_TOO_DEEP = f"the JSON is nested more than {limits.MAX_NESTING} deep. Flatten the row."


def read_json(source: TextFile, columns: Sequence[Column]) -> Iterator[Item]:
    """The content decides between lines and an array: the two suffixes are often swapped."""
    with source.open() as file:
        start = file.read(_CHUNK_CHARACTERS).lstrip()
        if start.startswith("["):
            file.seek(0)
            yield from _records(_Array(source.path, file).elements(), columns, source.path)
            return
    if re.match(r"\{[ \t]*[\r\n]\s*\"", start):
        raise TableError(
            source.path,
            0,
            "a JSON object here spans several lines. Write an array of objects, or one "
            "object a line (`jq -c`).",
        )
    yield from _records(_lines(source), columns, source.path)


def _lines(source: TextFile) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(source.lines(), 1):
        # Joining files with `cat` leaves their byte order marks inside.
        if not (row := line.lstrip("\ufeff").strip()):
            continue
        try:
            value, end = _DECODER.raw_decode(row)
            if end < len(row):
                raise json.JSONDecodeError("Extra data", row, end)
        except RecursionError:
            value = BadRow(number, _TOO_DEEP)
        except ValueError as error:
            cut = "" if line.endswith(("\n", "\r")) else " The file may have been cut short."
            value = BadRow(number, f"{_invalid(error)}{cut} Mend or remove the line.")
        yield number, BadRow(number, _TOO_DEEP) if _too_deep(value, row) else value


def _invalid(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting')})."
    return "a number has too many digits."


def _too_deep(value: object, row: str) -> bool:
    if row.count("[") + row.count("{") <= limits.MAX_NESTING:
        return False
    level = [value]
    for _ in range(limits.MAX_NESTING):
        inside = []
        for item in level:
            if type(item) is list:
                inside += item
            elif type(item) is tuple:
                inside += [member for _, member in item]
        level = inside
    return any(type(item) in (list, tuple) for item in level)


class _Array:
    """Holds a window of the file, which grows only as far as one element needs."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._window, self._at, self._line = "", 0, 1

    def elements(self) -> Iterator[tuple[int, object]]:
        self._expect("[")
        while self._peek() != "]":
            yield self._line, self._value()
            if self._peek() != "]":
                self._expect(",")
        self._expect("]")
        if self._peek():
            raise self._error("there is more after the array's end. Keep one array in a file.")

    def _value(self) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
            except RecursionError:
                raise self._error(_TOO_DEEP) from None
            except ValueError as error:
                # An element that the window cut fails at the window's end, or in its last string.
                at = getattr(error, "pos", self._at)
                cut = at > len(self._window) - 16 or str(error).startswith("Unterminated")
                if cut and self._read_more():
                    continue
                self._move_to(at)
                raise self._error(f"{_invalid(error)} Mend it, or copy the file again.") from None
            if end < len(self._window) or not self._read_more():
                break
        if _too_deep(value, self._window[self._at : end]):
            value = BadRow(self._line, _TOO_DEEP)
        self._move_to(end)
        return value

    def _peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            space = _SPACE.match(self._window, self._at)
            end = space.end() if space else self._at
            if end < len(self._window) or not self._read_more():
                self._move_to(end)
                return self._window[end : end + 1]

    def _expect(self, character: str) -> None:
        if (found := self._peek()) != character:
            what = f"expected {character!r}" if found else "the array never ends"
            raise self._error(f"not valid JSON ({what}). Mend it, or copy the file again.")
        self._at += 1

    def _read_more(self) -> bool:
        held = len(self._window) - self._at
        if held > limits.MAX_ROW_CHARACTERS:
            raise limits.too_long(self._path, self._line)
        room = limits.MAX_ROW_CHARACTERS + 1 - held
        if more := self._file.read(min(room, max(_CHUNK_CHARACTERS, held))):
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _move_to(self, end: int) -> None:
        passed = self._window[self._at : end]
        self._line += passed.count("\n") + passed.count("\r") - passed.count("\r\n")
        self._at = end

    def _error(self, problem: str) -> TableError:
        return TableError(self._path, self._line, problem)


def _records(
    rows: Iterator[tuple[int, object]], columns: Sequence[Column], path: Path
) -> Iterator[Item]:
    # JSON has no header. The first rows stand in, so that a wrong name is one problem, not many.
    first = list(islice(rows, limits.MAX_TITLE_LINES))
    objects = [(line, row) for line, row in first if type(row) is tuple]
    header = list(dict.fromkeys(key for _, row in objects for key, _ in row))
    for column in columns:
        if objects and column.required and not column.matches(header):
            raise column.missing(header, path, objects[0][0])

    layouts: dict[tuple[str, ...], list[int | None] | str] = {}
    chosen: dict[Column, str] = {}
    for line, row in chain(first, rows):
        if type(row) is not tuple:
            problem = 'the row is not a JSON object. Write it as {"column": value, ...}.'
            yield row if isinstance(row, BadRow) else BadRow(line, problem)
            continue
        keys, values = zip(*row, strict=True) if row else ((), ())
        if (layout := layouts.get(keys)) is None:
            layout = _layout(keys, columns, chosen, path, line)
            if len(layouts) < _MAX_REMEMBERED_LAYOUTS:
                layouts[keys] = layout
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
