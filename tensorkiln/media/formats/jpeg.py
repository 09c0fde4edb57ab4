"""JPEG. Pillow fails on odd metadata, and ignores libjpeg's warnings of corrupt pixels."""

import re
from collections.abc import Iterator
from typing import BinaryIO

import simplejpeg
from PIL import Image

from tensorkiln.media.errors import DamagedError
from tensorkiln.media.formats.parts import BLANK, Part, file_size, find, joined, read_at

_MARKER = rb"\xff[\xc0-\xcf\xd9-\xfe]"  # other than a restart within a scan
_START, _END, _SCAN = b"\xff\xd8", b"\xff\xd9", b"\xff\xda"
_SEQUENTIAL_FRAMES = (b"\xff\xc0", b"\xff\xc1")
_FIRST_METADATA = b"\xff\xe0"
# EXIF and XMP give the orientation. The others give the colours, if they are this long.
_NEEDED_METADATA = re.compile(
    rb"\xff\xe1|\xff\xe0..JFIF\0.{9}|\xff\xee..Adobe.{7}|\xff\xe2..ICC_PROFILE\0..", re.DOTALL
)
_LAYOUTS = {"RGB": ("RGBX", "RGBX"), "L": ("GRAY", "L")}  # as libjpeg and Pillow name them
_DAMAGE = re.compile("Corrupt JPEG data|Premature end|Inconsistent progression")
_SPARE_BYTES = re.compile(r"(\d+) extraneous bytes")
_USUAL_SPARE_BYTES = 8  # some cameras round a scan up to whole words


def jpeg_picture(file: BinaryIO) -> list[Part]:
    """The first picture, without the metadata that cannot change it."""
    kept = (
        span
        for head, span in _segments(file)
        if head < _FIRST_METADATA or _NEEDED_METADATA.match(head)
    )
    return [_START, *kept, _END]


def flawless_jpeg(file: BinaryIO, header: Image.Image) -> Image.Image | None:
    """Its pixels, unless libjpeg has any warning. So a sound file is decoded only once."""
    if header.mode not in _LAYOUTS:
        return None
    layout, mode = _LAYOUTS[header.mode]
    try:
        pixels = simplejpeg.decode_jpeg(
            joined(file, jpeg_picture(file)).read(), layout, strict=True
        )
    except ValueError:
        return None
    return Image.frombuffer(mode, header.size, pixels, "raw", mode, 0, 1)


def check_jpeg(file: BinaryIO) -> str | None:
    """Refuses damage. Returns a sign that may be damage or the writer's habit."""
    # libjpeg reports only its first warning, so it is shown nothing that gives a harmless one.
    parts: list[Part] = [_START]
    sequential = blank = False
    for head, span in _segments(file):
        sequential |= head.startswith(_SEQUENTIAL_FRAMES)
        if head.startswith(_SCAN):
            data = span[2 + int.from_bytes(head[2:4]) :]
            # Zeros that end a scan are padding, if the picture is complete without them.
            blank |= find(file, BLANK[1:] + rb"[^\0]", data) is not None
            # Some phones leave three fields at zero that a sequential scan does not use.
            fields: list[Part] = [range(span.start, data.start - 3), b"\0\x3f\0", data]
            parts += fields if sequential else [span]
        elif head < _FIRST_METADATA:
            parts.append(span)
    content = joined(file, [*parts, _END]).read()
    warning = _warning(content)
    if _SPARE_BYTES.search(warning) and content.endswith(b"\0" + _END):
        warning = _warning(content[:-2].rstrip(b"\0") + bytes(2) + _END)
    if (spare := _SPARE_BYTES.search(warning)) and not blank:
        unusual = int(spare[1]) > _USUAL_SPARE_BYTES
        return f"{spare[1]} bytes of its picture data are left over" if unusual else None
    if _DAMAGE.search(warning):  # other errors are Pillow's to judge: it reads more kinds of JPEG
        raise DamagedError(warning)
    return None


def _warning(content: bytes) -> str:
    try:
        simplejpeg.decode_jpeg(content, "gray", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return ""


def _segments(file: BinaryIO) -> Iterator[tuple[bytes, range]]:
    """The first bytes and the place of each, up to the end marker. A scan includes its data."""
    size, sequential, scanned = file_size(file), False, False
    start = find(file, _MARKER, range(size))
    while start is not None:
        if (head := read_at(file, start, 18)).startswith(_END):
            return
        end = start + 2 + int.from_bytes(head[2:4])
        following = find(file, _MARKER, range(end, size))
        sequential |= head.startswith(_SEQUENTIAL_FRAMES)
        if scanned := head.startswith(_SCAN):
            end = following or size
        yield head[: end - start], range(start, min(end, size))
        start = following
    # Decoding shows whether a sequential picture lacks more than that marker.
    if not (sequential and scanned):
        raise DamagedError("the JPEG has no end marker")
