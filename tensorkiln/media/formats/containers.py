"""Matroska, AVI and GIF. Each part states its length, which shows a cut or a blank stretch.

FFmpeg has no strict mode for these: it ends early, or searches on for the next part it can read.
Each check refuses a broken structure, and says whether the header's duration can be ignored.
"""

import os
import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from tensorkiln.media.errors import DamagedError
from tensorkiln.media.formats.parts import blocks, file_size, find, read_at

_SEGMENT, _CLUSTER, _CRC = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75", b"\xbf"
_FRAME_ELEMENTS = (_CLUSTER, b"\xa0", b"\xa3")
_RIFF_NAME = re.compile(rb"[ -~]{4}")
_RIFF_LISTS = {b"RIFF": 4, b"LIST": 4, b"ANMF": 16}
"""How many bytes precede the chunks inside."""
_RIFF_UNKNOWN_LENGTHS = (0, 0xFFFF_FFFF)
_AVI_FRAME = re.compile(rb"\d\d(d[bc]|wb)")
_STRAY_GIF_BYTES = 8  # some encoders close a block twice


def check_matroska(file: BinaryIO) -> bool:
    size, start = file_size(file), 0
    segment_end = cluster_end = 0  # a live recording states neither
    while start < (segment_end or size):
        name, data, length = _element(read_at(file, start, 12), start)
        if not name or (end := data + length) > size:
            stated = start < max(segment_end, cluster_end) or name in (_SEGMENT, *_FRAME_ELEMENTS)
            _require_trailer(file, start, re.escape(_CLUSTER), stated=stated)
            break
        if name == _CRC and start < cluster_end:
            checksum = 0
            for block in blocks(file, range(end, cluster_end)):
                checksum = zlib.crc32(block, checksum)
            if checksum != int.from_bytes(read_at(file, data, 4), "little"):
                raise DamagedError(f"the checksum at byte {start:,} is wrong")
        if name == _SEGMENT and length:
            segment_end = end
        elif name == _CLUSTER and length:
            cluster_end = end
        start = data if name in (_SEGMENT, _CLUSTER) else end
    return bool(segment_end)


def check_avi(file: BinaryIO) -> bool:
    """Only the lists of frames count: cameras often get the other lengths wrong."""
    size, end, frames_end = file_size(file), 0, 0
    for name, data in riff_chunks(file):
        if name == b"LIST" and read_at(file, data.start, 4) == b"movi":
            frames_end = data.stop if len(data) not in _RIFF_UNKNOWN_LENGTHS else 0
        elif name not in _RIFF_LISTS and data.stop <= size:
            end = data.stop
        elif _AVI_FRAME.match(name):
            raise _breaks_off(data.start)
    if end + 1 < frames_end or not frames_end:  # one written to a pipe states no lengths
        _require_trailer(file, end, rb"00d[bc]", stated=bool(frames_end))
    return True


def check_gif(file: BinaryIO) -> bool:
    """One that lacks only its closing byte is whole."""
    size, stray = file_size(file), 0
    _skip_palette(file, read_at(file, 0, 13)[10:11])
    while file.tell() != size and (block := file.read(1)) != b";":
        if block == b",":
            _skip_palette(file, file.read(9)[8:])
        elif block != b"!":
            if block != b"\0" or (stray := stray + 1) > _STRAY_GIF_BYTES:
                raise _breaks_off(min(size, file.tell()))
            continue
        stray = 0
        file.read(1)  # a frame's code size, or an extension's label
        while (length := file.read(1)) != b"\0":
            if not length:
                raise _breaks_off(size)
            file.seek(length[0], os.SEEK_CUR)
    return True


def riff_chunks(file: BinaryIO) -> Iterator[tuple[bytes, range]]:
    """The name and data of each chunk, those in lists of frames included, while they have names."""
    start = 0
    while _RIFF_NAME.match(head := read_at(file, start, 12)) and len(head) >= 8:
        name, length = head[:4], int.from_bytes(head[4:8], "little")
        yield name, range(start + 8, start + 8 + length)
        inside = name in _RIFF_LISTS and (name != b"LIST" or head[8:] in (b"movi", b"rec "))
        start += 8 + (_RIFF_LISTS[name] if inside else length + length % 2)


def _element(head: bytes, start: int) -> tuple[bytes, int, int]:
    """A Matroska element's name (none if invalid), where its data starts, and its length or 0."""
    name_bytes = 9 - head[0].bit_length()
    length_bytes = 9 - int.from_bytes(head[name_bytes : name_bytes + 1]).bit_length()
    if name_bytes > 4 or length_bytes > 8:
        return b"", start, 0
    unknown = (1 << 7 * length_bytes) - 1
    length = int.from_bytes(head[name_bytes : name_bytes + length_bytes]) & unknown
    return head[:name_bytes], start + name_bytes + length_bytes, length % unknown


def _skip_palette(file: BinaryIO, flags: bytes) -> None:
    if flags and flags[0] & 0x80:
        file.seek(3 * (2 << (flags[0] & 7)), os.SEEK_CUR)


def _require_trailer(file: BinaryIO, start: int, frame: bytes, *, stated: bool) -> None:
    """Other bytes may follow the last part. A blank stretch would have begun within that part."""
    size = file_size(file)
    blank = start + 1 < size and not any(read_at(file, max(0, start - 16), 32))
    if stated or blank or find(file, frame, range(start, size)) is not None:
        raise _breaks_off(start)


def _breaks_off(position: int) -> DamagedError:
    return DamagedError(f"it breaks off at byte {position:,}")
