"""Every name, flag, choice and key of version 0.1.0 is still there."""

from pathlib import Path

from tests.platform.released_surface import surface

RELEASED = Path(__file__).with_name("written_by_0_1_0_surface.txt")


def test_nothing_that_was_released_is_gone(tmp_path):
    assert set(RELEASED.read_text().splitlines()) - surface(tmp_path) == set()
