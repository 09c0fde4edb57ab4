import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from tensorkiln.media.images import decode_image, viewed_image
from tests.vision.helpers import noise

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# The same profile with its red and blue primaries exchanged.
SWAPPED = SRGB.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
# A grey profile whose values are linear light.
_CURVE = b"curv" + bytes(8)
LINEAR_GREY = (
    SRGB[:16] + b"GRAY" + SRGB[20:128] + struct.pack(">I4sII", 1, b"kTRC", 144, 12) + _CURVE
)
LINEAR_GREY = len(LINEAR_GREY).to_bytes(4) + LINEAR_GREY[4:]


@pytest.fixture
def view(tmp_path):
    def save_and_view(image, name, **options):
        image.save(tmp_path / name, **options)
        with viewed_image(tmp_path / name) as viewed:
            return np.array(viewed.convert("RGB"), int)

    return save_and_view


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp", "a.tif", "a.avif"])
def test_a_profile_is_applied_except_for_ming(view, tmp_path, name):
    image = Image.new("RGB", (16, 16), (200, 100, 30))
    plain = view(image, name)
    assert np.array_equal(view(image, name, icc_profile=SRGB), plain)
    assert np.abs(view(image, name, icc_profile=SWAPPED) - plain[..., ::-1]).max() <= 1
    assert np.array_equal(decode_image(tmp_path / name, 16, 16)[0], plain)


@pytest.mark.parametrize("mode", ["P", "RGBA"])
def test_a_profile_with_a_palette_or_transparency(view, mode):
    image = Image.new("RGBA", (2, 1), (255, 0, 0, 255))
    image.putpixel((1, 0), (0, 9, 0, 0))
    shown = view(image.convert(mode), "a.png", icc_profile=SWAPPED)
    assert np.abs(shown - [[[0, 0, 255], [255, 255, 255]]]).max() <= 1


@pytest.mark.parametrize(("mode", "level"), [("L", 128), ("I;16", 128 * 257)])
def test_a_grey_profile(view, mode, level):
    image = Image.new(mode, (4, 4), level)
    assert (view(image, "a.png") == 128).all()
    assert np.abs(view(image, "a.png", icc_profile=LINEAR_GREY) - 188).max() <= 1


@pytest.mark.parametrize(("profile", "why"), [(b"junk", "damaged"), (LINEAR_GREY, "is for GRAY")])
def test_a_profile_that_viewers_ignore_is_named(view, caplog, profile, why):
    assert np.array_equal(
        view(Image.fromarray(noise(8, 8)), "a.png", icc_profile=profile), noise(8, 8)
    )
    assert "a.png is not used" in caplog.text
    assert why in caplog.text


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {"subsampling": 0}),
        ("RGB", {"subsampling": 1}),
        ("RGB", {"subsampling": 2, "progressive": True}),
        ("RGB", {"keep_rgb": True}),
        ("L", {}),
        ("CMYK", {}),
    ],
)
def test_a_jpeg_has_the_very_pixels_that_pillow_gives(view, tmp_path, mode, options, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    shown = view(Image.fromarray(noise(37, 53)).convert(mode), "a.jpg", exif=exif, **options)
    with Image.open(tmp_path / "a.jpg") as plain:
        upright = ImageOps.exif_transpose(plain).convert("RGB")
    assert np.array_equal(shown, upright)
    resized = upright.resize((32, 32), Image.Resampling.BICUBIC)
    assert np.array_equal(decode_image(tmp_path / "a.jpg", 32, 32)[0], resized)
