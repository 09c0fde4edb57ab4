"""Cutting rows into units, and saying what each unit has to do."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tensorkiln.store.plan import Unit
from tensorkiln.store.rows import Layout, numbers, positions

DEFAULT_SHARD_ROWS = 500
MAX_SHARD_BYTES = 1 << 30
# Dagster spends some 50 ms on a partition, so a very large plan gets larger shards.
_DEFAULT_MAX_UNITS = 2000
# safetensors refuses a header past 100 MB, and escaping a text twice can make it 7 times longer.
_MAX_HEADER_TEXT_BYTES = 12_000_000
_HEADER_BYTES_A_ROW = 50

Numbers = NDArray[np.int64]


def cut(rows: pa.Table, layout: Layout, shard_size: int | None, first_unit: int) -> Numbers:
    """A unit number for each row, in the order given. Only a lone row can exceed the bounds."""
    shard_rows = shard_size or max(DEFAULT_SHARD_ROWS, -(-len(rows) // _DEFAULT_MAX_UNITS))
    text_bytes = numbers(pc.binary_length(rows["source"])) + 2 * numbers(
        pc.binary_length(rows["id"])
    )
    bounds = [
        (np.cumsum(np.append(0, cost)), limit)
        for cost, limit in (
            (numbers(rows["length"]) * layout.token_bytes, MAX_SHARD_BYTES),
            (text_bytes + _HEADER_BYTES_A_ROW, _MAX_HEADER_TEXT_BYTES),
        )
    ]
    units = np.empty(len(rows), np.int64)
    start, unit = 0, first_unit
    while start < len(rows):
        ends = (np.searchsorted(sums, sums[start] + limit, "right") - 1 for sums, limit in bounds)
        end = max(start + 1, min(start + shard_rows, *map(int, ends)))
        units[start:end] = unit
        start, unit = end, unit + 1
    return units


def members(units: Numbers) -> dict[int, Numbers]:
    """Unit -> the positions of its rows."""
    order = np.argsort(units, kind="stable")
    names, starts = np.unique(units[order], return_index=True)
    return dict(zip(names.tolist(), np.split(order, starts[1:]), strict=False))


def encoding_rows(rows: pa.Table) -> Numbers:
    """For each row, the row that encodes its key: the one in the lowest unit. -1 if stored."""
    absent = np.flatnonzero(np.array(rows["file"].is_null()))
    absent = absent[np.argsort(numbers(rows["unit"])[absent], kind="stable")]
    keys = rows.select(["key"]).take(absent)
    encoding = np.full(len(rows), -1)
    encoding[absent] = absent[numbers(positions(keys, keys, "key"))]
    return encoding


def describe(
    rows: pa.Table, encoding: Numbers, stored: NDArray[np.bool_], layout: Layout
) -> dict[int, Unit]:
    units, lengths = numbers(rows["unit"]), numbers(rows["length"])
    described = {}
    for number, own in members(units).items():
        sources = encoding[own]
        encoded = own[sources == own]
        tokens = int(lengths[own].sum())
        described[number] = Unit(
            rows=len(own),
            tokens=tokens,
            bytes=tokens * layout.token_bytes,
            stored=bool(stored[own].all()),
            encode_rows=len(encoded),
            encode_tokens=int(lengths[encoded].sum()),
            after=sorted(set(units[sources[sources >= 0]].tolist()) - {number}),
        )
    return described
