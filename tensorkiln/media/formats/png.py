"""PNG. Pillow fails on odd metadata, and neither checks the pixels' checksum nor counts rows."""

import re
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from tensorkiln.media.errors import DamagedError
from tensorkiln.media.formats.parts import Part, blocks, file_size, read_at

_SIGNATURE = range(8)
_END = b"\0\0\0\0IEND\xae\x42\x60\x82"
_BEFORE_PIXELS = (b"IHDR", b"PLTE", b"tRNS")
# The orientation, and the colour profile.
_NEEDED_METADATA = re.compile(
    rb"eXIf|..Xt(exif|Raw profile type exif|XML:com\.adobe\.xmp)\0|iCCP[^\0]{1,79}\0\0"
)
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
# The first column and row of each pass over the picture, and its steps along them.
_ONE_PASS = [(0, 0, 1, 1)]
_ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
_ADAM7 += [(0, 1, 1, 2)]
_INFLATED_BYTES_AT_ONCE = 1 << 20


def png_picture(file: BinaryIO) -> list[Part]:
    """The first picture, without the metadata that cannot change it."""
    header: list[Part] = [_SIGNATURE]
    pixels: list[Part] = []
    for name, chunk in _chunks(file):
        if name == b"IDAT":
            pixels.append(chunk)
        elif not pixels and (name in _BEFORE_PIXELS or _is_needed(file, name, chunk)):
            header.append(chunk)
    return [*header, *pixels, _END]


def is_animated_png(file: BinaryIO) -> bool:
    return any(name == b"fdAT" for name, _ in _chunks(file))


def check_png(file: BinaryIO) -> None:
    """zlib holds the pixels to the checksum at the end of their stream."""
    inflater, missing = zlib.decompressobj(), 0
    for name, chunk in _chunks(file):
        if name == b"IHDR":
            missing = _inflated_size(read_at(file, chunk.start + 8, 13))
        elif name == b"IDAT":
            for block in blocks(file, chunk[8:-4]):
                while not inflater.eof and (
                    rows := inflater.decompress(block, _INFLATED_BYTES_AT_ONCE)
                ):
                    missing, block = missing - len(rows), inflater.unconsumed_tail
                    if missing < -_INFLATED_BYTES_AT_ONCE:
                        raise DamagedError("it has more pixels than its header says")
    if missing > 0 or not inflater.eof:
        raise DamagedError("its pixel data ends early")


def _chunks(file: BinaryIO) -> Iterator[tuple[bytes, range]]:
    size, start = file_size(file), _SIGNATURE.stop
    while re.fullmatch(rb"(?s).{4}(?!IEND)\w{4}", head := read_at(file, start, 8)):
        end = start + 12 + int.from_bytes(head[:4])
        if end > size and head[4:] == b"IDAT":
            raise DamagedError("the PNG ends within its pixels")
        yield head[4:], range(start, min(end, size))
        start = end


def _is_needed(file: BinaryIO, name: bytes, chunk: range) -> bool:
    if not _NEEDED_METADATA.match(name + read_at(file, chunk.start + 8, 81)):
        return False
    content = read_at(file, chunk.start + 4, len(chunk) - 4)
    return zlib.crc32(content[:-4]) == int.from_bytes(content[-4:])


def _inflated_size(header: bytes) -> int:
    width, height, depth, colour, _, _, interlaced = struct.unpack(">2I5B", header)
    size = 0
    for left, top, across, down in _ADAM7 if interlaced else _ONE_PASS:
        if bits := len(range(left, width, across)) * depth * _CHANNELS[colour]:
            size += len(range(top, height, down)) * (1 + (bits + 7) // 8)
    return size
