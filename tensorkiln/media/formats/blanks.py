"""WebP and AVIF have no checksum, and their decoders make a picture of any bytes, zeros included.

A flat picture has runs of zeros too, so a run only calls for the closer look that is taken here.
"""

from contextlib import suppress
from typing import Any, BinaryIO

import av
from PIL import Image

from tensorkiln.media.errors import DamagedError
from tensorkiln.media.formats.containers import riff_chunks
from tensorkiln.media.formats.parts import BLANK, Part, file_size, find, joined

_COLOURS, _ALPHA = (b"VP8 ", b"VP8L"), b"ALPH"
_LAST_BYTES = 32


def check_webp(file: BinaryIO) -> None:
    """After a blank the decoder is out of step: it fails, or is done before the last bytes."""
    chunks = []
    for name, data in riff_chunks(file):
        chunks.append(data)
        if name in (*_COLOURS, _ALPHA) and find(file, BLANK, data) is not None:
            with suppress(OSError, EOFError):
                shortened = joined(file, _without_last_bytes(chunks))
                with Image.open(shortened, formats=["WEBP"]) as image:
                    image.load()
                raise DamagedError("part of the WebP's data is blank")
        if name in _COLOURS:
            return


def check_avif(file: BinaryIO) -> None:
    """In its strict mode, the AV1 decoder checks that each tile ends where its data does."""
    if find(file, BLANK, range(file_size(file))) is None:
        return
    file.seek(0)
    try:
        container = av.open(file, "r", format="mov", metadata_errors="ignore")
    except av.FFmpegError:  # it reads fewer kinds of AVIF than Pillow does
        return
    with container:
        for packet in container.demux():
            if packet.is_keyframe and packet.stream.type == "video" and BLANK in bytes(packet):
                decoder: Any = av.CodecContext.create("libdav1d", "r")
                decoder.options = {"strict": "strict"}
                try:
                    decoder.decode(packet)
                    decoder.decode(None)
                except av.FFmpegError:
                    raise DamagedError("part of the AVIF's data is blank") from None


def _without_last_bytes(chunks: list[range]) -> list[Part]:
    """The file, with the last of these chunks shortened, and the lengths around it to match."""
    parts: list[Part] = []
    start, last = 0, chunks[-1]
    for data in chunks:
        if last.start in data:
            parts += [range(start, data.start - 4), (len(data) - _LAST_BYTES).to_bytes(4, "little")]
            start = data.start
    return [*parts, last[:-_LAST_BYTES], range(last.stop, chunks[0].stop)]
