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

_CHUNK_BYTES = 1 << 20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_STRANGERS = {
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
    encoding: str
    notices: tuple[Notice, ...] = ()

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Line ends are kept. A stray byte becomes a surrogate, so that only its row is refused."""
        with _unpacked(self.path) as file:
            try:
                yield io.TextIOWrapper(file, self.encoding, "surrogateescape", newline="")
            except UnicodeError as error:
                raise TableError(
                    self.path,
                    0,
                    f"it is not valid {self.encoding}. Check that the file is complete, "
                    "or name its encoding with --encoding.",
                ) from error

    def lines(self) -> Iterator[str]:
        """Only LF, CRLF and CR end a line: U+2028 and its kind are text."""
        with self.open() as file:
            number = 0
            while line := file.readline(limits.MAX_ROW_CHARACTERS + 1):
                number += 1
                if len(line) > limits.MAX_ROW_CHARACTERS:
                    raise limits.too_long(self.path, number)
                yield line


def text_file(path: Path, encoding: str | None = None) -> TextFile:
    """A byte order mark decides the encoding; then `encoding`; then UTF-8, or Windows-1252."""
    with _unpacked(path) as file:
        head = file.read(1024)
        refuse_stranger(path, head)
        if isinstance(file, gzip.GzipFile):
            while file.read(_CHUNK_BYTES):
                limits.require_plausible_size(path, file.tell())
        marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
        if known := marked or encoding:
            return TextFile(path, known)
        if b"\0" in head[:4]:
            return TextFile(path, _unmarked_wide_encoding(path, head))
        file.seek(0)
        if _is_utf8(file):
            return TextFile(path, "utf-8")
    notice = Notice(
        "not UTF-8, so read as Windows-1252. If that is wrong, name the encoding with --encoding."
    )
    return TextFile(path, "cp1252", (notice,))


def refuse_stranger(path: Path, head: bytes) -> None:
    for start, what in _STRANGERS.items():
        if head.startswith(start):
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
                yield cast(BinaryIO, unpacked)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            problem = f"the gzip file is cut short or damaged ({error}). Copy it again."
            raise TableError(path, 0, problem) from error
