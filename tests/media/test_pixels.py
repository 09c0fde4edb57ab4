"""Resizing in strips gives the very values of the plain way, which holds whole copies."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tensorkiln.media import pixels
from tensorkiln.media.errors import MAX_SOURCE_PIXELS
from tensorkiln.media.memory import room_for

sizes = st.tuples(st.integers(1, 400), st.integers(1, 400))


@pytest.fixture(autouse=True, scope="module")
def small_strips():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pixels, "_STRIP_PIXELS", 2000)
        yield


def rgba(size):
    return np.random.default_rng(0).integers(0, 256, (*size, 4), np.uint8)


def on_white(image):
    paper = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")


@settings(max_examples=200)
@given(sizes, sizes, st.sampled_from(["RGB", "RGBA", "LA", "P", "1", "CMYK"]), st.integers(1, 8))
def test_an_image(size, target, mode, orientation):
    image = Image.fromarray(rgba(size)).convert(mode)
    plain = on_white(image)
    plain.getexif()[0x0112] = orientation
    plain = ImageOps.exif_transpose(plain).resize(target[::-1], Image.Resampling.BICUBIC)
    assert np.array_equal(pixels.resized_image(image, orientation, *target), plain)


@settings(max_examples=200)
@given(sizes, sizes, st.sampled_from([3, 4]))
def test_a_frame(size, target, channels):
    frame = rgba(size)[..., :channels]
    planes = torch.from_numpy(np.array(on_white(Image.fromarray(frame)), np.float32))
    planes = torch.nn.functional.interpolate(planes.permute(2, 0, 1)[None], target, mode="bicubic")
    plain = planes[0].permute(1, 2, 0).round().clamp(0, 255).byte()
    assert np.array_equal(pixels.resized_frame(frame, *target), plain)


def test_two_large_pictures_are_not_held_at_once():
    large, entered = MAX_SOURCE_PIXELS // 2 + 1, threading.Event()

    def other():
        with room_for(large):
            entered.set()

    with room_for(large), room_for(1000):
        threading.Thread(target=other).start()
        assert not entered.wait(0.2)
    assert entered.wait(60)
