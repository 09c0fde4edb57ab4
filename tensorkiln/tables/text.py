"""Bytes to lines: gzip, encodings, and files that are not text at all."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from tensorkiln.tables import limits
from tensorkiln.tables.records import Notice, TableError

_CHUNK_BYTES = 1 << 16
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_UTF8 = Notice(
    "not UTF-8, so read as Windows-1252. If that is wrong, name the encoding with --encoding."
)
_STRANGERS = {
    b"PAR1\x15": "a Parquet file. End its name in .parquet.",
    b"version https://git-lfs.": "a Git LFS pointer, not the file. Fetch it with `git lfs pull`.",
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV UTF-8.",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV UTF-8.",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it, or pack it with gzip.",
    b"\xfd7zXZ": "packed with xz. Unpack it, or pack it with gzip.",
    b"{\\rtf": "rich text. Save it as plain text.",
    b"<!DOCTYPE html": "a web page. Download the raw file.",
    b"<!doctype html": "a web page. Download the raw file.",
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
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextFile]:
    """A byte order mark decides the encoding; then `encoding`; then UTF-8, or Windows-1252."""
    with _unpacked(path) as file:
        head = file.read(1024)
        refuse_stranger(path, head)
        marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
        encoding = marked or encoding
        notices = []
        if not encoding and head.count(0) > len(head) / 10:  # UTF-16, or not text at all
            encoding = _unmarked_wide_encoding(path, head)
        elif not encoding and not _is_utf8(file):
            encoding, notices = "cp1252", [_NOT_UTF8]
        file.seek(0)
        # A stray byte becomes a surrogate, so that only its own row is refused.
        text = io.TextIOWrapper(file, encoding or "utf-8", "surrogateescape", newline="")
        try:
            yield TextFile(path, text, notices)
        except UnicodeError as error:
            problem = (
                f"it is not valid {text.encoding}. Check that the file is complete, "
                "or name its encoding with --encoding."
            )
            raise TableError(path, 0, problem) from error


def refuse_stranger(path: Path, head: bytes) -> None:
    if head.startswith(tuple(_STRANGERS)):
        what = next(what for start, what in _STRANGERS.items() if head.startswith(start))
        raise TableError(path, 0, f"this is {what}")


def _unmarked_wide_encoding(path: Path, head: bytes) -> str:
    for encoding in ("utf-16-le", "utf-16-be"):
        start = head[:4].decode(encoding, "replace")
        if start.isascii() and "\0" not in start:
            return encoding
    raise TableError(
        path, 0, "this is not text. Check the file, or name its encoding with --encoding."
    )


def _is_utf8(file: BinaryIO) -> bool:
    """True for damaged UTF-8 too: one cut character must not garble all the others."""
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    only_ascii = True
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        if not decoder.decode(chunk).isascii():
            return True
        only_ascii &= chunk.isascii()
    return only_ascii


@contextmanager
def _unpacked(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            yield file
            return
        try:
            with gzip.open(file) as unpacked:
                while unpacked.read(_CHUNK_BYTES):  # far quicker than finding out row by row
                    limits.require_plausible_size(path, unpacked.tell())
                unpacked.seek(0)
                yield cast(BinaryIO, unpacked)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            problem = f"the gzip file is cut short or damaged ({error}). Copy it again."
            raise TableError(path, 0, problem) from error
