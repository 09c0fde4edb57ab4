"""Image files as upright 8-bit RGB."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from threading import Event
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, PngImagePlugin
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from tensorkiln.core.files.members import Readable
from tensorkiln.core.progress import log
from tensorkiln.core.wording import first_line
from tensorkiln.media.colour import ProfileError, to_srgb
from tensorkiln.media.errors import (
    MAX_SOURCE_PIXELS,
    DamagedError,
    UnreadableError,
    require_within_limits,
)
from tensorkiln.media.formats.blanks import check_avif, check_webp
from tensorkiln.media.formats.containers import check_gif
from tensorkiln.media.formats.identify import opened_media
from tensorkiln.media.formats.jpeg import check_jpeg, flawless_jpeg, jpeg_picture
from tensorkiln.media.formats.parts import joined
from tensorkiln.media.formats.png import check_png, is_animated_png, png_picture
from tensorkiln.media.memory import room_for
from tensorkiln.media.pixels import SIDEWAYS, resized_image, upright_srgb

# `Image.open` would hide why a file of a known format does not open.
_OPENERS: dict[str, Callable[[BinaryIO], ImageFile.ImageFile]] = {
    "JPEG": lambda file: JpegImageFile(joined(file, jpeg_picture(file))),
    "PNG": lambda file: PngImagePlugin.PngImageFile(joined(file, png_picture(file))),
    "WebP": WebPImageFile,
    "BMP": BmpImageFile,
    "TIFF": TiffImageFile,
    "AVIF": AvifImageFile,
    "GIF": GifImageFile,
}
# Each refuses damage that Pillow would conceal. A text that it returns is a doubt.
_CHECKS: dict[str, Callable[[BinaryIO], object]] = {
    "JPEG": check_jpeg,
    "PNG": check_png,
    "WebP": check_webp,
    "AVIF": check_avif,
    "GIF": check_gif,
}
_UNSUPPORTED = re.compile(
    "cannot handle|unknown (pixel|raw)|unsupported|not supported|exif payload", re.IGNORECASE
)

# Our own limit applies, and odd metadata is no fault. A filter inside a `with` block would not be
# safe in the decoding threads.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")
# Editors keep their history in the XMP that holds the orientation, often past Pillow's 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 16 << 20)


class Still(NamedTuple):
    height: int
    width: int
    unused: str | None = None


def probe_image(path: Readable) -> Still:
    """The upright size. No pixel is decoded."""
    with _opened(path) as (image, file, format):
        height, width = image.size if _orientation(image) in SIDEWAYS else image.size[::-1]
        more = is_animated_png(file) if format == "PNG" else getattr(image, "is_animated", False)
        return Still(height, width, "the frames or pages after the first" if more else None)


def decode_image(
    path: Readable, height: int, width: int, stop: Event | None = None
) -> NDArray[np.uint8]:
    """One frame, as [1, height, width, 3]."""
    with _decoded(path, stop) as (image, orientation, _):
        return np.array(resized_image(image, orientation, height, width))[None]


@contextmanager
def viewed_image(path: Readable, stop: Event | None = None) -> Iterator[Image.Image]:
    """At full size and in sRGB, as RGB or RGBX. It lasts only as long as the block."""
    with _decoded(path, stop) as (image, orientation, profile):
        try:
            transform = to_srgb(profile, image.mode) if profile else None
        except ProfileError as error:
            log.warning("The colour profile of %s is not used: %s.", path, error)
            transform = None
        with closing(upright_srgb(image, orientation, transform)) as viewed:
            yield viewed


@contextmanager
def _decoded(path: Readable, stop: Event | None) -> Iterator[tuple[Image.Image, int, bytes | None]]:
    """The pixels as they are stored, their orientation, and their colour profile."""
    with ExitStack() as held:
        with _opened(path) as (header, file, format):
            held.enter_context(room_for(header.height * header.width))
            held.callback(header.close)  # frees its pixels before another thread takes the room
            if stop is not None and stop.is_set():
                raise InterruptedError
            orientation = _orientation(header)
            image = flawless_jpeg(file, header) if format == "JPEG" else None
            if image:
                held.callback(image.close)
            else:
                if format in _CHECKS and isinstance(doubt := _CHECKS[format](file), str):
                    log.warning("%s is used, but may be damaged: %s. Look at it.", path, doubt)
                header.load()
        profile = header.info.get("icc_profile")
        yield image or header, orientation, profile if isinstance(profile, bytes) else None


@contextmanager
def _opened(path: Readable) -> Iterator[tuple[Image.Image, BinaryIO, str]]:
    with opened_media(path) as (file, format):
        if format not in _OPENERS:
            raise UnreadableError("it is a video")
        try:
            file.seek(0)
            image = _OPENERS[format](file)
            require_within_limits(image.height, image.width)
            if image.mode in ("I", "F"):
                raise UnreadableError("its values have no fixed range: save it with 8 or 16 bits")
            yield image, file, format
        except Image.DecompressionBombError:
            raise UnreadableError(f"past the limit of {MAX_SOURCE_PIXELS:,} pixels") from None
        except (UnreadableError, MemoryError, InterruptedError):
            raise
        except Exception as error:  # Pillow's decoders raise many types for a damaged file.
            if getattr(error, "strerror", None):
                raise
            # A TIFF's compression is looked up by its number.
            if _UNSUPPORTED.search(reason := first_line(error)) or reason.isdigit():
                raise UnreadableError(
                    f"Pillow does not read this kind of {format} ({reason}). Convert it to PNG"
                ) from error
            raise DamagedError(reason) from error


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    try:
        # The base method reads the header. PNG's own decodes the picture to look behind it.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers, too, show a picture with damaged EXIF as it is stored.
        return 1
