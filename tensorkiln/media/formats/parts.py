"""Parts of a file, read without holding all of it."""

import io
import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import BinaryIO, cast

Part = range | bytes
"""Positions in the file, or bytes to read in their place."""

BLANK = bytes(64)
"""Rare in compressed data, and shorter than any block that a disk or a download leaves blank."""

_BLOCK_BYTES = 1 << 20


def file_size(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def read_at(file: BinaryIO, start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)


def blocks(file: BinaryIO, span: range) -> Iterator[bytes]:
    for start in span[::_BLOCK_BYTES]:
        yield read_at(file, start, min(_BLOCK_BYTES, span.stop - start))


def find(file: BinaryIO, pattern: bytes, span: range) -> int | None:
    """The first position at which a regular expression matches, within the length of `BLANK`."""
    start, count = span.start, 256
    while start < span.stop:
        block = read_at(file, start, min(count + len(BLANK), span.stop - start))
        if match := re.search(pattern, block):
            return start + match.start()
        start, count = start + count, min(4 * count, _BLOCK_BYTES)
    return None


def joined(file: BinaryIO, parts: Sequence[Part]) -> BinaryIO:
    return cast(BinaryIO, _Joined(file, parts))


class _Joined(io.BufferedIOBase):
    def __init__(self, file: BinaryIO, parts: Sequence[Part]) -> None:
        self._file, self._parts, self._position = file, parts, 0
        self._starts = [0, *accumulate(map(len, parts))]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._starts[-1])[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        end = self._starts[-1]
        if size is not None and size >= 0:
            end = min(end, self._position + size)
        pieces = []
        while self._position < end:
            index = bisect_right(self._starts, self._position) - 1
            start = self._starts[index]
            piece = self._parts[index][self._position - start : end - start]
            self._position += len(piece)
            if isinstance(piece, range):
                piece = read_at(self._file, piece.start, len(piece))
            pieces.append(piece)
        return b"".join(pieces)
