"""Bytes to lines: gzip, encodings, and files that are not text at all."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from tensorkiln.core.files.members import Readable
from tensorkiln.core.files.signatures import HEAD_BYTES, describe
from tensorkiln.tables import limits
from tensorkiln.tables.records import OR_NAME_ENCODING, Notice, TableError

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
# With more code pages to choose from, short captions would be guessed wrongly.
_ENCODINGS = (*_MARKED, "utf-16-le", "utf-16-be", "utf-8", "ascii", "cp1252")
_FIRST_LINE_PAST_ASCII = re.compile(rb"[\1-\x7f]*+[^\n\0]++\n(?!\0)")
_REMEDIES = {
    "a Parquet file": "End its name in .parquet.",
    "a zip archive": "Unpack it or, if it is a workbook, save the sheet as CSV UTF-8.",
}


@dataclass(frozen=True)
class TextFile:
    path: Path
    file: TextIO
    notices: list[Notice]

    def lines(self) -> Iterator[str]:
        """From the start, with their ends: LF, CRLF or CR. U+2028 and its kind are text."""
        self.file.seek(0)
        number = 0
        while line := self.file.readline(limits.MAX_ROW_CHARACTERS + 1):
            number += 1
            if len(line) > limits.MAX_ROW_CHARACTERS:
                raise limits.too_long(self.path, number)
            yield line


@contextmanager
def open_text(readable: Readable, named: str | None = None) -> Iterator[TextFile]:
    """A byte order mark decides the encoding, then the one that is `named`, then chardet."""
    import chardet  # not for `--help`

    path = readable if isinstance(readable, Path) else Path(readable.name)
    with _unpacked(readable) as file:
        refuse_other_format(path, file.read(HEAD_BYTES))
        sample = _sample(file)
        found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
        encoding = found if found in _MARKED else named or found
        file.seek(0)
        # A stray byte becomes a surrogate, so that only its own row is refused.
        text = io.TextIOWrapper(file, encoding or "utf-8", "surrogateescape", newline="")
        source = TextFile(path, text, [])
        try:
            if not sample.isascii():
                source.notices.extend(_doubts(source, found, named))
            yield source
        except UnicodeError as error:
            problem = f"it is not valid {text.encoding}. Copy it again{OR_NAME_ENCODING}."
            raise TableError(path, 0, problem) from error


def _sample(file: BinaryIO) -> bytes:
    """The file up to its first line that is not ASCII, less the middle of a long ASCII stretch.

    Damage further on then spoils only its own row, and a large file is never held.
    """
    file.seek(0)
    chunks = iter(lambda: file.read(HEAD_BYTES), b"")
    sample = next(chunks, b"")
    if sample.isascii():
        sample += next(filterfalse(bytes.isascii, chunks), b"")
    sample += next(chunks, b"")
    if sample.isascii() and 0 not in sample:
        return b""  # nothing to judge, and judging takes longer than reading a caption
    line = _FIRST_LINE_PAST_ASCII.match(sample)
    return line[0] if line else sample


def _doubts(source: TextFile, found: str | None, named: str | None) -> Iterator[Notice]:
    family = (found or "").removesuffix("-sig")
    disagrees = named and not codecs.lookup(named).name.startswith(family)
    if disagrees and found in _MARKED:
        yield Notice(f"--encoding is not used for it: its byte order mark says {family}.")
    elif disagrees and found == "utf-8":
        yield Notice(
            f"it looks like UTF-8, and was read as {named} because of --encoding. If that garbles "
            "it, convert the other files to UTF-8 and leave --encoding out."
        )
    elif not named and found == "cp1252":
        _refuse_garbled(source)
        yield Notice(
            "not UTF-8, so read as Windows-1252. "
            f"If that is wrong, save it as UTF-8{OR_NAME_ENCODING}."
        )


def _refuse_garbled(source: TextFile) -> None:
    """A wrong guess, from a damaged sample, must not turn every `é` into `Ã©`."""
    for number, line in enumerate(source.lines(), 1):
        if not line.encode("cp1252", "surrogateescape").decode(errors="ignore").isascii():
            problem = (
                "the file is not valid UTF-8, and as Windows-1252 this line is garbled. "
                f"Save it as valid UTF-8{OR_NAME_ENCODING}."
            )
            raise TableError(source.path, number, problem)
    source.file.seek(0)


def refuse_other_format(path: Path, head: bytes) -> None:
    if head and (content := describe(head)):
        remedy = _REMEDIES.get(content.name) or content.remedy or "Save it as CSV or JSONL."
        raise TableError(path, 0, f"this is {content.name}. {remedy}")


@contextmanager
def _unpacked(path: Readable) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        if not (packed and isinstance(path, Path)):
            yield file
            return
        try:
            with gzip.open(file) as unpacked:
                while unpacked.read(1 << 16):  # far quicker than finding out row by row
                    limits.require_plausible_size(path, unpacked.tell())
                unpacked.seek(0)
                yield cast(BinaryIO, unpacked)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            problem = f"the gzip file is cut short or damaged ({error}). Copy it again."
            raise TableError(path, 0, problem) from error
