import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from tensorkiln.core.hub import find_model
from tensorkiln.vision.ming.architecture import Architecture
from tensorkiln.vision.ming.media import Media
from tensorkiln.vision.ming.patches import Picture, normalised, pack, to_patches
from tensorkiln.vision.ming.processor_config import read_preprocessing
from tensorkiln.vision.settings import MediaSettings
from tests.vision.helpers import CLIPS, EXPECTED, IMAGES, MEDIA_FILES, MODEL


def rules(**options):
    settings = MediaSettings(model=str(MODEL), media=[MEDIA_FILES], out="unused", **options)
    return read_preprocessing(find_model(str(MODEL)), Architecture(), settings)


RULES = rules(video_min_pixels=4096)
sides = st.integers(1, 6000)


@pytest.mark.parametrize("name", IMAGES + CLIPS)
def test_patches_equal_the_original_preprocessing(name):
    media = Media.probe(MEDIA_FILES / name, "image" if name in IMAGES else "video", RULES)
    patches = to_patches(media.decode(MEDIA_FILES / name, RULES), RULES).flatten(0, 1)
    assert [list(media.grid_thw)] == EXPECTED[f"{name}/grid_thw"].tolist()
    assert (normalised(patches, RULES) - EXPECTED[f"{name}/pixel_values"]).abs().max() < 1e-6


@given(sides, sides, st.integers(1024, 10**5), st.integers(10**5, 2 * 10**7))
def test_sizes_agree_with_transformers(height, width, least, most):
    assume(min(height, width) > 16 and max(height, width) <= 200 * min(height, width))
    grid = RULES.model_copy(update={"min_pixels": least, "max_pixels": most}).image_grid(
        height, width
    )
    assert (16 * grid[1], 16 * grid[2]) == smart_resize(height, width, 32, least, most)


def test_a_thin_side_is_one_block_and_leaves_the_other_alone():
    assert RULES.image_grid(10, 400) == (1, 2, 24)


@pytest.mark.parametrize(
    ("count", "rate", "taken"), [(1, 30, 1), (30, 24, 3), (7, 1, 7), (10**6, 30, 170)]
)
def test_frames_taken(count, rate, taken):
    assert RULES.frames_to_take(count, rate) == taken


def test_a_clips_frames_share_one_budget():
    assert rules().video_grid(1080, 1920, 4) == (2, 68, 120)
    assert rules().video_grid(1080, 1920, 170) == (85, 18, 32)


def test_a_given_limit_wins_over_the_default_at_the_other_end():
    assert rules(video_max_pixels=4096).video_grid(32, 32, 2) == (1, 4, 4)
    assert rules(min_pixels=65_536).image_grid(256, 256) == (1, 16, 16)


@given(st.lists(st.integers(1, 50)), st.integers(1, 100))
def test_packing_keeps_every_picture_in_order_and_fills_the_budget(sizes, budget):
    pictures = [
        Picture("a", item, torch.empty(size), (1, 1, size)) for item, size in enumerate(sizes)
    ]
    batches = list(pack(pictures, lambda: budget))
    assert [picture.step for batch in batches for picture in batch] == list(range(len(sizes)))
    totals = [np.sum([sizes[picture.step] for picture in batch]) for batch in batches]
    for batch, total in zip(batches, totals, strict=True):
        assert total <= budget or len(batch) == 1
    for total, following in zip(totals, batches[1:], strict=False):
        assert total + sizes[following[0].step] > budget
