"""Image files as upright 8-bit RGB."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageSequence, PngImagePlugin, UnidentifiedImageError

from tensorkiln.core.wording import first_line
from tensorkiln.vision.preprocessing import (
    MAX_SOURCE_PIXELS,
    UnreadableError,
    require_within_limits,
)

# Told apart by content, whatever the extension. Some of Pillow's others run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_TURN_FOR_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITE_IS_ZERO = 0
_SIDEWAYS = (5, 6, 7, 8)

# Our own limit applies. A filter inside a `with` block would not be safe in the decoding threads.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Image generators store their whole workflow in a PNG, often past Pillow's 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 16 << 20)


def image_size(path: Path) -> tuple[int, int]:
    """The upright height and width, from the header alone."""
    with _opened(path) as image:
        sideways = _orientation(image) in _SIDEWAYS
        return (image.width, image.height) if sideways else (image.height, image.width)


def read_image(path: Path) -> Image.Image:
    with _opened(path) as image:
        turn = _TURN_FOR_ORIENTATION.get(_orientation(image))
        picture = to_rgb(image)
    return picture if turn is None else picture.transpose(turn)


def decode_image(path: Path, height: int, width: int) -> NDArray[np.uint8]:
    """One frame, as [1, height, width, 3]."""
    return np.array(read_image(path).resize((width, height), Image.Resampling.BICUBIC))[None]


def require_whole_gif(path: Path) -> None:
    """FFmpeg plays a cut GIF without a word. One that lacks only its closing byte is whole."""
    with path.open("rb") as file:
        file.seek(-2, os.SEEK_END)
        if file.read() == b"\0;":
            return
    with _opened(path) as image:
        for frame in ImageSequence.Iterator(image):
            frame.load()


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips at 255, which turns nearly everything white.
        deep, tiff = np.asarray(image), getattr(image, "tag_v2", {})
        white = 2 ** tiff.get(ExifTags.Base.BitsPerSample, [16])[0] - 1
        grey = ((deep.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
        if tiff.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
            grey = 255 - grey
        if "transparency" in image.info:
            grey[deep == image.info["transparency"]] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    try:
        # A file object, since a mapped file that is cut meanwhile would kill the process.
        with (
            path.open("rb") as file,
            Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as image,
        ):
            require_within_limits(image.height, image.width)
            if image.mode in ("I", "F"):
                raise UnreadableError("its values have no fixed range: save it with 8 or 16 bits")
            yield image
    except UnidentifiedImageError:
        raise UnreadableError(f"not an image in a known format ({', '.join(_FORMATS)})") from None
    except Image.DecompressionBombError:
        raise UnreadableError(f"past the limit of {MAX_SOURCE_PIXELS:,} pixels") from None
    except (UnreadableError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        reason = getattr(error, "strerror", None) or f"damaged or cut short: {first_line(error)}"
        raise UnreadableError(reason) from error


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return 1
    try:
        # The base method reads the header. PNG's own decodes the picture to look behind it.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers, too, show a picture with damaged EXIF as it is stored.
        return 1
