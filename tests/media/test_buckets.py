import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tensorkiln.media import fitting
from tensorkiln.media.buckets import STEPS, Buckets, Fit
from tensorkiln.media.errors import UnreadableError
from tests.vision.helpers import noise

AREA = 1024**2


# From the trainers' own functions.
@pytest.mark.parametrize(
    ("source", "musubi", "musubi_small", "kohya", "kohya_small"),
    [
        ((4032, 3024), (1184, 880), (1184, 880), (1152, 896), (1088, 832)),
        ((3024, 4032), (880, 1184), (880, 1184), (896, 1152), (832, 1088)),
        ((1920, 1080), (1360, 768), (1360, 768), (1344, 768), (1344, 768)),
        ((1000, 1000), (1024, 1024), (992, 992), (1024, 1024), (960, 960)),
        ((640, 427), (1248, 832), (640, 416), (1216, 832), (640, 384)),
        ((5000, 500), (2048, 512), (2048, 512), (2048, 256), (3200, 320)),
    ],
)
def test_the_trainers_buckets(source, musubi, musubi_small, kohya, kohya_small):
    rules = [Buckets(rule, AREA, STEPS[rule], up) for rule in STEPS for up in (True, False)]
    assert [one.fit(source).bucket for one in rules] == [musubi, musubi_small, kohya, kohya_small]
    assert (len(rules[0].sizes), len(rules[2].sizes)) == (65, 41)


sides = st.integers(1, 5000)


@given(st.sampled_from(list(STEPS)), st.booleans(), st.integers(64, 1500), sides, sides)
def test_a_picture_covers_its_bucket_and_keeps_its_shape(rule, upscale, side, width, height):
    buckets = Buckets(rule, side**2, STEPS[rule], upscale)
    try:
        fit = buckets.fit((width, height))
    except UnreadableError:
        assert not upscale
        return
    assert all(
        0 < kept <= whole and not kept % buckets.step for whole, kept in zip(*fit, strict=True)
    )
    assert math.prod(fit.bucket) <= 1.01 * side**2
    assert abs(fit.scaled[0] * height - fit.scaled[1] * width) <= max(width, height)
    if upscale:
        assert buckets.fit(fit.bucket) == (fit.bucket, fit.bucket)


small = st.integers(1, 24)


@given(small, small, st.data())
def test_shrinking_averages_by_area(width, height, data):
    scaled = data.draw(st.tuples(st.integers(1, width), st.integers(1, height)))
    fit = Fit(scaled, data.draw(st.tuples(*(st.integers(1, side) for side in scaled))))
    pixels, (left, top, right, bottom) = noise(height, width), fit.crop
    fine = pixels.repeat(scaled[1], 0).repeat(scaled[0], 1)
    exact = fine.reshape(scaled[1], height, scaled[0], width, 3).mean((1, 3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "_STRIP_PIXELS", 50)
        result = fitting.fitted(Image.fromarray(pixels), fit)
    assert np.abs(result - exact[top:bottom, left:right]).max() < 0.501


def test_pillows_box_filter_would_not_pass():
    image = Image.fromarray(noise(22, 22))
    box = np.asarray(image.resize((20, 20), Image.Resampling.BOX), int)
    assert np.abs(box - fitting.fitted(image, Fit((20, 20), (20, 20)))).max() > 30
