"""The values of JSON Lines or of a JSON array, one at a time, each with its line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tensorkiln.tables import limits
from tensorkiln.tables.records import (
    BadRow,
    TableError,
)
from tensorkiln.tables.text import TextFile

# An object arrives as a tuple of pairs, so that a repeated key is seen and not overwritten.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)
_SPACE = re.compile(r"[ \t\r\n]*")
_CHUNK_CHARACTERS = 1 << 16
_TOO_DEEP = f"the JSON is nested more than {limits.MAX_NESTING} deep. Flatten the row."


def line_values(source: TextFile) -> Iterator[tuple[int, object]]:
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


class Array:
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
