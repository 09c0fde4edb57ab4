"""A few inputs on one small picture, as the encoder reads them: upright, and on white."""

import io
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from tensorkiln.vision.images import read_image
from tensorkiln.vision.preprocessing import UnreadableError
from tensorkiln.vision.videos import first_frame

TILES = 12
_COLUMNS = 4
_SIDE, _CAPTION, _GAP = 144, 16, 6
_CAPTION_CHARACTERS = 24


def contact_sheet(items: Sequence[tuple[str, str, str]]) -> bytes:
    """A PNG of up to `TILES` items, each an id, a kind and a path. A video shows one frame."""
    shown = items[:TILES]
    width, height = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    columns, rows = min(len(shown), _COLUMNS), -(-len(shown) // _COLUMNS)
    sheet = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP), "gainsboro")
    pen = ImageDraw.Draw(sheet)
    for index, (id, kind, path) in enumerate(shown):
        left, top = _GAP + index % _COLUMNS * width, _GAP + index // _COLUMNS * height
        try:
            sheet.paste(_tile(kind, Path(path)), (left, top))
        except UnreadableError:
            pen.text((left + _SIDE / 2, top + _SIDE / 2), "unreadable", "darkred", anchor="mm")
        pen.text((left, top + _SIDE + 2), " ".join(id.split())[-_CAPTION_CHARACTERS:], "black")
    png = io.BytesIO()
    sheet.quantize().save(png, "PNG")  # a third of the bytes, for the event log
    return png.getvalue()


def _tile(kind: str, path: Path) -> Image.Image:
    picture = read_image(path) if kind == "image" else Image.fromarray(first_frame(path))
    return ImageOps.pad(picture, (_SIDE, _SIDE), color="gainsboro")
