"""The values of JSON Lines or of one large JSON value, one at a time, each with its line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tensorkiln.tables import limits
from tensorkiln.tables.records import BadRow, TableError
from tensorkiln.tables.text import TextFile

# An object arrives as a tuple of pairs, so that a repeated key is seen and not overwritten.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)
_SPACE = re.compile(r"[ \t\r\n]*")
# Joining files with `cat` leaves their byte order marks inside.
_ROW_START = re.compile(r"[^\s\ufeff]")
_CHUNK_CHARACTERS = 1 << 16
_TOO_DEEP = "the JSON is nested too deeply. Flatten the row."


def line_values(source: TextFile) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(source.lines(), 1):
        if not (start := _ROW_START.search(line)):
            continue
        try:
            value, end = _DECODER.raw_decode(line, start.start())
            if line[end:].strip():
                raise json.JSONDecodeError("Extra data", line, end)
        except RecursionError:
            value = BadRow(number, _TOO_DEEP)
        except ValueError as error:
            cut = "" if line.endswith(("\n", "\r")) else " The file may have been cut short."
            value = BadRow(number, f"{_invalid(error)}{cut} Fix or remove the line.")
        yield number, value


def _invalid(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "a number has too many digits."
    if error.msg.startswith("Invalid control") and error.doc[error.pos] in "\r\n":
        return "not valid JSON (the line ends inside a string)."
    return f"not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting')})."


class Stream:
    """Holds a window of the file, which grows only as far as one element needs."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._window, self._at, self._line = "", 0, 1

    def elements(self) -> Iterator[tuple[int, object]]:
        """Of the array that comes next."""
        for _ in self._parts("[", "]"):
            yield self._line, self.value()

    def members(self) -> Iterator[tuple[int, str]]:
        """The keys of the object that comes next. After each, the caller takes its value."""
        for _ in self._parts("{", "}"):
            line, key = self._line, str(self.value())
            self._expect(":")
            self.peek()
            yield line, key

    def require_end(self, what: str) -> None:
        if self.peek():
            raise self._error(f"there is more after the {what}'s end. Keep one {what} in a file.")

    def _parts(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._expect(",")
        self._expect(closing)

    def value(self) -> object:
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
                raise self._error(f"{_invalid(error)} Fix it, or copy the file again.") from None
            if end < len(self._window) or not self._read_more():
                break
        self._move_to(end)
        return value

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            space = _SPACE.match(self._window, self._at)
            end = space.end() if space else self._at
            if end < len(self._window) or not self._read_more():
                self._move_to(end)
                return self._window[end : end + 1]

    def _expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            what = f"expected {character!r}" if found else "it never ends"
            raise self._error(f"not valid JSON ({what}). Fix it, or copy the file again.")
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
        lf, cr, both = (self._window.count(mark, self._at, end) for mark in ("\n", "\r", "\r\n"))
        self._line += lf + cr - both
        self._at = end

    def _error(self, problem: str) -> TableError:
        return TableError(self._path, self._line, problem)
