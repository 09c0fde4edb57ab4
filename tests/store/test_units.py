import itertools
from collections import Counter
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.store.format.rows import Row
from tensorkiln.store.write import units

ROW = Row("id", "key", "text")


def cut(sizes, shard_size, first=0):
    cutter = units.UnitCutter(itertools.count(first), shard_size, len(sizes))
    return [cutter.unit_for(ROW, size) for size in sizes]


@given(st.lists(st.integers(0, 40), min_size=1, max_size=60), st.integers(1, 9))
def test_units_are_as_full_as_their_bounds_allow(sizes, shard_size):
    with patch.object(units, "MAX_SHARD_BYTES", 30):
        numbers = cut(sizes, shard_size, 5)
    assert numbers[0] == 5
    assert {later - one for one, later in itertools.pairwise(numbers)} <= {0, 1}
    for _, members in itertools.groupby(range(len(sizes)), numbers.__getitem__):
        own = list(members)
        total = sum(sizes[row] for row in own)
        assert len(own) <= shard_size
        assert total <= 30 or len(own) == 1
        if own[-1] + 1 < len(sizes):
            assert len(own) == shard_size or total + sizes[own[-1] + 1] > 30


def test_the_default_size_grows_only_for_a_very_large_plan():
    assert list(Counter(cut([1] * 1200, None)).values()) == [500, 500, 200]
    assert cut([1] * 1_200_000, None)[-1] == 1999
