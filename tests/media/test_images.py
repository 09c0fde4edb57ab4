import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from tensorkiln.media.errors import UnreadableError
from tensorkiln.media.images import decode_image, probe_image
from tests.vision.helpers import noise


def image_size(path):
    return probe_image(path)[:2]


def read_image(path):
    return decode_image(path, *image_size(path))[0]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied(tmp_path, suffix, orientation):
    path = tmp_path / f"photo.{suffix}"
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(noise(20, 30)).save(path, exif=exif)
    with path.open("rb") as file:
        upright = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    assert image_size(path) == ((30, 20) if orientation > 4 else (20, 30))
    assert np.array_equal(read_image(path), upright)


def palette_image():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {}, (255, 0, 0)),
        ("grey.jpg", Image.new("L", (8, 8), 90), {}, (90, 90, 90)),
        ("bits.png", Image.new("1", (8, 8), 1), {}, (255, 255, 255)),
        ("palette.png", palette_image(), {}, (10, 200, 30)),
        ("clear-palette.png", palette_image(), {"transparency": 1}, (255, 255, 255)),
        ("deep.png", Image.new("I;16", (8, 8), 100 * 257), {}, (100, 100, 100)),
        ("deep.tiff", Image.new("I;16B", (8, 8), 100 * 257), {}, (100, 100, 100)),
        ("clear-deep.png", Image.new("I;16", (8, 8), 7), {"transparency": 7}, (255, 255, 255)),
        ("half.png", Image.new("RGBA", (8, 8), (0, 0, 255, 128)), {}, (127, 127, 255)),
        ("grey-alpha.png", Image.new("LA", (8, 8), (0, 0)), {}, (255, 255, 255)),
        ("keyed.png", Image.new("RGB", (8, 8)), {"transparency": (0, 0, 0)}, (255, 255, 255)),
        ("clear.webp", Image.new("RGBA", (8, 8)), {"lossless": True}, (255, 255, 255)),
        ("really-png.jpg", Image.new("RGB", (8, 8), "blue"), {"format": "PNG"}, (0, 0, 255)),
        ("bad-exif.jpg", Image.new("L", (8, 8), 90), {"exif": b"Exif\0\0junk"}, (90, 90, 90)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_mode_becomes_the_colour_that_a_viewer_shows(tmp_path, name, image, options, colour):
    image.save(tmp_path / name, **options)
    assert image_size(tmp_path / name) == (8, 8)
    assert np.abs(np.asarray(read_image(tmp_path / name)) - np.array(colour)).max() <= 1


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_the_size_comes_from_the_header_alone(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(noise(64, 96)).save(path)
    loads = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", loads.append)
    assert image_size(path) == (64, 96)
    assert not loads


@pytest.mark.parametrize(
    ("width", "height", "reason"),
    [(13_000, 13_000, "150,000,000"), (90_000, 90_000, "150,000,000"), (201, 1, "aspect ratio")],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_limits_are_held_against_the_header(tmp_path, width, height, reason):
    path = tmp_path / "claim.png"
    Image.new("L", (1, 1)).save(path)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(UnreadableError, match=reason):
        image_size(path)


@pytest.mark.parametrize(("mode", "format"), [("F", "TIFF"), ("RGB", "EPS")])
def test_what_has_no_safe_reading_is_refused(tmp_path, mode, format):
    Image.new(mode, (8, 8)).save(tmp_path / "a.png", format=format)
    with pytest.raises(UnreadableError, match=r"no fixed range|PostScript"):
        image_size(tmp_path / "a.png")


@pytest.mark.parametrize(("bits", "byte", "photometric"), [(12, 255, 1), (16, 0, 0)])
def test_white_in_a_deep_tiff_is_white(tmp_path, bits, byte, photometric):
    data = bytes([byte]) * (8 * 8 * bits // 8)
    tags = {256: 8, 257: 8, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 8, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(data))
    (tmp_path / "a.tif").write_bytes(
        header + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    )
    assert np.asarray(read_image(tmp_path / "a.tif")).min() == 255


def test_a_png_may_carry_a_generators_workflow(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * 2_000_000, zip=True)
    Image.fromarray(noise(8, 8)).save(tmp_path / "a.png", pnginfo=text)
    assert np.array_equal(read_image(tmp_path / "a.png"), noise(8, 8))
