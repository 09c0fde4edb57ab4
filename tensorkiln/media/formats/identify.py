"""A media file's format, by its first bytes and never by its name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from tensorkiln.core.files.members import Readable
from tensorkiln.core.files.names import Kind
from tensorkiln.core.files.signatures import HEAD_BYTES, Content, describe
from tensorkiln.media.errors import UnreadableError

IMAGE_FORMATS = ("JPEG", "PNG", "WebP", "BMP", "TIFF", "AVIF", "GIF")
VIDEO_FORMATS = ("MP4", "Matroska", "AVI", "GIF")

_TO_IMAGE, _TO_VIDEO = "Convert it to PNG or JPEG.", "Convert it to MP4."
# The first match counts. A string is a format that is read.
_SIGNATURES: dict[bytes, str | Content] = {
    rb"\xff\xd8\xff": "JPEG",
    rb"\x89PNG\r\n\x1a\n.{4}CgBI": Content("Apple's variant of PNG", _TO_IMAGE),
    rb"\x89PNG\r\n\x1a\n": "PNG",
    rb"RIFF.{4}WEBP": "WebP",
    rb"BM.{12}[\x0c-\x7c]\0\0\0": "BMP",
    rb"II\*\0.{4}CR\x02|.{4}ftypcrx ": Content("a camera's raw image", _TO_IMAGE),
    rb"II[*+]\0|MM\0[*+]|II\0\*|MM\*\0": "TIFF",
    rb"GIF8[79]a": "GIF",
    rb".{4}ftyp(?:m[is]f1(?:.{4}){1,8}?)?avi[fs]": "AVIF",
    rb".{4}ftyp(?:he[iv][cxms]|m[is]f1)": Content("a HEIC or HEIF image", _TO_IMAGE),
    rb".{4}(?:ftyp|moov|mdat)|\0.{3}(?:styp|sidx|moof|wide|free|skip|junk|pnot|uuid)": "MP4",
    rb"\x1a\x45\xdf\xa3": "Matroska",
    rb"RIFF.{4}AVI": "AVI",
    rb"\xff\x0a|\0\0\0\x0cJXL ": Content("a JPEG XL image", _TO_IMAGE),
    rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ": Content("a JPEG 2000 image", _TO_IMAGE),
    rb"8BPS\0": Content("a Photoshop document", _TO_IMAGE),
    rb"v/1\x01": Content("an OpenEXR image", _TO_IMAGE),
    rb"\0\0\x01\0[^\0]\0": Content("a Windows icon", _TO_IMAGE),
    rb"P[1-6]\s+[#\d]": Content("a Netpbm image", _TO_IMAGE),
    rb"%!PS": Content("a PostScript document", _TO_IMAGE),
    rb"\s*(?:<[?!].*)?<svg": Content("an SVG drawing", _TO_IMAGE),
    rb"(?:.{4})?G.{187,191}G.{187,191}G\D|\0\0\x01\xba": Content("an MPEG stream", _TO_VIDEO),
    rb"FLV\x01": Content("a Flash video", _TO_VIDEO),
    rb"\x30\x26\xb2\x75": Content("a Windows Media file", _TO_VIDEO),
    rb"OggS\0": Content("an Ogg file", _TO_VIDEO),
    rb"RIFF.{4}WAVE|fLaC|ID3[\x02-\x04]": Content("a sound file"),
    rb"#EXTM3U|ffconcat ": Content("a playlist", "Give the videos themselves."),
}


@contextmanager
def opened_media(path: Readable) -> Iterator[tuple[BinaryIO, str]]:
    """The file and its format. Any other file is refused as what it is."""
    try:
        with path.open("rb") as file:
            yield file, _format(file.read(HEAD_BYTES))
    except OSError as error:
        if error.strerror is None:
            raise
        raise UnreadableError(error.strerror) from error


def kind_of(path: Readable, listed_as: Kind) -> Kind:
    """Only a GIF can be either."""
    with opened_media(path) as (_, format):
        if format == "GIF":
            return listed_as
        return "image" if format in IMAGE_FORMATS else "video"


def _format(head: bytes) -> str:
    matches = (found for start, found in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
    found = next(matches, None) or describe(head)
    if isinstance(found, str):
        return found
    if found is None:
        raise UnreadableError(
            f"it is not an image or a video in a known format ({', '.join(IMAGE_FORMATS)}, "
            "MP4, MOV, MKV, WebM, AVI)"
        )
    if found.name == "all zeros":  # only its start was seen
        found = found._replace(name="blank at its start")
    raise UnreadableError(f"it is {found.name}. {found.remedy}".rstrip(". "))
