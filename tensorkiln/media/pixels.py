"""Decoded pixels of any mode -> upright RGB. It works in strips, to spare full-size copies."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.ImageCms import ImageCmsTransform

SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations that swap height and width."""

_LAST_ROW_FIRST = (3, 4, 6, 7)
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
_STRIP_PIXELS = 1 << 20


def resized_image(image: Image.Image, orientation: int, height: int, width: int) -> Image.Image:
    """One whole channel at a time: resizing in strips would round differently."""
    turn = _TURN_FOR_ORIENTATION.get(orientation)
    if turn is None and _is_plain(image):
        return image.resize((width, height), Image.Resampling.BICUBIC).convert("RGB")
    sideways = orientation in SIDEWAYS
    channel, channels = Image.new("L", image.size[::-1] if sideways else image.size), []
    for name in "RGB":
        for rows in _strips(image.height, image.width):
            _place(channel, _rgb_rows(image, rows).getchannel(name), rows, orientation)
        channels.append(channel.resize((width, height), Image.Resampling.BICUBIC))
    channel.close()
    return Image.merge("RGB", channels)


def upright_srgb(
    image: Image.Image, orientation: int, transform: ImageCmsTransform | None
) -> Image.Image:
    """The image itself, if there is nothing to change."""
    if orientation not in _TURN_FOR_ORIENTATION and transform is None and _is_plain(image):
        return image
    viewed = Image.new("RGB", image.size[::-1] if orientation in SIDEWAYS else image.size)
    for rows in _strips(image.height, image.width):
        _place(viewed, _rgb_rows(image, rows, transform), rows, orientation)
    return viewed


def resized_frame(frame: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    """RGB or RGBA, bicubic without antialiasing as the model saw its clips. Pillow cannot do that.

    torch sums along each row first, so narrowing strips of rows gives the same floats.
    """
    import torch

    def resize(pixels: torch.Tensor, height: int) -> torch.Tensor:
        planes = pixels.permute(2, 0, 1)[None]
        planes = torch.nn.functional.interpolate(planes, (height, width), mode="bicubic")
        return planes[0].permute(1, 2, 0)

    if frame.shape == (height, width, 3):
        return frame
    narrow = torch.empty(len(frame), width, 3, dtype=torch.float32)
    for rows in _strips(*frame.shape[:2]):
        strip = frame[rows]
        if strip.shape[2] == 4:
            strip = np.asarray(on_white(Image.fromarray(strip)))
        narrow[rows] = resize(torch.from_numpy(np.ascontiguousarray(strip, np.float32)), len(strip))
    return resize(narrow, height).round_().clamp_(0, 255).to(torch.uint8).numpy()


def _strips(height: int, width: int) -> Iterator[slice]:
    step = max(1, _STRIP_PIXELS // width)
    return (slice(top, min(height, top + step)) for top in range(0, height, step))


def _is_plain(image: Image.Image) -> bool:
    return image.mode in ("RGB", "RGBX") and not image.has_transparency_data


def _place(upright: Image.Image, strip: Image.Image, rows: slice, orientation: int) -> None:
    """Paste some stored rows where a viewer shows them."""
    turn, sideways = _TURN_FOR_ORIENTATION.get(orientation), orientation in SIDEWAYS
    count = upright.width if sideways else upright.height
    start = count - rows.stop if orientation in _LAST_ROW_FIRST else rows.start
    corner = (start, 0) if sideways else (0, start)
    upright.paste(strip if turn is None else strip.transpose(turn), corner)


def _rgb_rows(
    image: Image.Image, rows: slice, transform: ImageCmsTransform | None = None
) -> Image.Image:
    strip = image.crop((0, rows.start, image.width, rows.stop))
    if image.mode.startswith("I;16"):
        strip = _eight_bits(image, strip)
    elif image.has_transparency_data:
        strip = strip.convert("RGBA")
    if transform:
        colours = transform.apply(strip.convert(transform.input_mode))
        if strip.mode == "RGBA":
            colours.putalpha(strip.getchannel("A"))
        strip = colours
    return on_white(strip) if strip.mode == "RGBA" else strip.convert("RGB")


def _eight_bits(image: Image.Image, strip: Image.Image) -> Image.Image:
    # Pillow's own conversion clips at 255, which turns nearly everything white.
    deep, tiff = np.asarray(strip), getattr(image, "tag_v2", {})
    white = 2 ** tiff.get(ExifTags.Base.BitsPerSample, [16])[0] - 1
    grey = ((deep.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
    if tiff.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[deep == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def on_white(image: Image.Image) -> Image.Image:
    paper = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")
