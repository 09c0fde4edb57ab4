import errno
import tempfile
from operator import itemgetter
from unittest.mock import Mock, patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln import KilnError
from tensorkiln.core import sorting


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 100_000))), st.integers(1, 300_000))
def test_it_is_a_stable_sort_however_it_spills(items, run_bytes):
    with patch.object(sorting, "RUN_BYTES", run_bytes):
        sorter = sorting.Sorter(itemgetter(0))
        for item in items:
            sorter.add(item, item[1])
        expected = sorted(items, key=itemgetter(0))
        assert list(zip(sorter, sorter, strict=True)) == list(zip(expected, expected, strict=True))
        assert len(sorter) == len(items)


def test_a_full_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", Mock(side_effect=OSError(errno.ENOSPC, "Full")))
    with pytest.raises(KilnError, match=r"Full\. Set TMPDIR"):
        sorting.Sorter(abs).add(1, sorting.RUN_BYTES)
