"""Choosing rows without copying the texts, which are most of the memory."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

# Below this, a slice for each run of neighbouring rows costs more than a copy.
_ROWS_PER_SLICE = 200


def select(table: pa.Table, positions: NDArray[np.intp]) -> pa.Table:
    """`table.take(positions)`, for positions that are all different."""
    if not len(positions):
        return table.schema.empty_table()
    steps = np.diff(positions)
    cuts = np.flatnonzero(steps != 1) + 1
    if len(cuts) * _ROWS_PER_SLICE <= len(positions):
        runs = pairwise([0, *cuts, len(positions)])
        return pa.concat_tables(table.slice(positions[start], end - start) for start, end in runs)
    if (steps > 0).all():  # unlike `take`, `filter` does not first join the table's chunks
        mask = np.zeros(len(table), bool)
        mask[positions] = True
        return table.filter(mask)
    return table.take(positions)
