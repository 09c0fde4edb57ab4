from unittest.mock import patch

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.store import units
from tensorkiln.store.rows import Layout

LAYOUT = Layout("float32", 1)


def table(lengths):
    names = [str(number) for number in range(len(lengths))]
    return pa.table({"id": names, "source": names, "length": lengths})


@given(st.lists(st.integers(0, 40), min_size=1, max_size=60), st.integers(1, 9))
def test_units_are_as_full_as_their_bounds_allow(lengths, shard_size):
    with patch.object(units, "MAX_SHARD_BYTES", 30 * LAYOUT.token_bytes):
        numbers = units.cut(table(lengths), LAYOUT, shard_size, 5)
    assert numbers[0] == 5
    assert set(np.diff(numbers)) <= {0, 1}
    for own in units.members(numbers).values():
        tokens = sum(lengths[row] for row in own)
        assert len(own) <= shard_size
        assert tokens <= 30 or len(own) == 1
        if own[-1] + 1 < len(lengths):
            assert len(own) == shard_size or tokens + lengths[own[-1] + 1] > 30


def test_the_default_size_grows_only_for_a_very_large_plan():
    assert np.bincount(units.cut(table([1] * 1200), LAYOUT, None, 0)).tolist() == [500, 500, 200]
    assert units.cut(table([1] * 1_200_000), LAYOUT, None, 0).max() == 1999
