"""A few inputs on one small picture, as the encoder reads them: upright, and on white."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageOps

from tensorkiln.core.files.members import Readable
from tensorkiln.media.formats.identify import kind_of
from tensorkiln.media.images import decode_image, probe_image
from tensorkiln.media.videos import first_frame, frame_size

TILES = 12
_COLUMNS = 4
_SIDE, _CAPTION, _GAP = 144, 16, 6
LABEL_CHARACTERS = 24


def contact_sheet(tiles: Sequence[tuple[str, Image.Image | None]], *, exact: bool = False) -> bytes:
    """A PNG of up to `TILES` labelled pictures. None stands for one that cannot be read."""
    shown = tiles[:TILES]
    width, height = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    columns, rows = min(len(shown), _COLUMNS), -(-len(shown) // _COLUMNS)
    sheet = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP), "gainsboro")
    pen = ImageDraw.Draw(sheet)
    for index, (label, picture) in enumerate(shown):
        left, top = _GAP + index % _COLUMNS * width, _GAP + index // _COLUMNS * height
        if picture:
            sheet.paste(ImageOps.pad(picture, (_SIDE, _SIDE), color="gainsboro"), (left, top))
        else:
            pen.text((left + _SIDE / 2, top + _SIDE / 2), "unreadable", "darkred", anchor="mm")
        pen.text((left, top + _SIDE + 2), " ".join(label.split())[-LABEL_CHARACTERS:], "black")
    png = io.BytesIO()
    # A palette takes a third of the bytes in the event log.
    (sheet if exact else sheet.quantize()).save(png, "PNG")
    return png.getvalue()


def thumbnail(file: Readable) -> Image.Image:
    """A video shows its first frame."""
    kind = kind_of(file, "image")
    size = probe_image(file)[:2] if kind == "image" else frame_size(file)
    height, width = (max(1, round(_SIDE * side / max(size))) for side in size)
    if kind == "image":
        return Image.fromarray(decode_image(file, height, width)[0])
    return Image.fromarray(first_frame(file, height, width))
