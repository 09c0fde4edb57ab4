from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.probes.snapshots.grid import regular_grid


def test_a_half_rounds_to_the_even_position():
    assert regular_grid((1, 1, 6), max_tokens=3)[:, 2].tolist() == [0, 2, 5]
    assert regular_grid((1, 1, 8), max_tokens=3)[:, 2].tolist() == [0, 4, 7]


@given(st.integers(1, 6), st.integers(1, 40), st.integers(1, 40), st.integers(1, 400))
def test_the_grid_is_ordered_inside_the_clip_and_within_the_limit(frames, height, width, most):
    coords = [tuple(row) for row in regular_grid((frames, height, width), most).tolist()]
    assert coords == sorted(set(coords))
    assert {frame for frame, _, _ in coords} == set(range(frames))
    assert all(0 <= row < height and 0 <= column < width for _, row, column in coords)
    assert len(coords) <= max(most, frames)
    if frames * height * width <= most:
        assert len(coords) == frames * height * width
