"""Putting recaptioned rows in the place of the rows that they replace."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.prompts.selection import select

_BLOCK_ROWS = 65_536


def with_targets(rows: pa.Table, overrides: pa.Table) -> pa.Table:
    """Add `target`: the position of the first row that each override replaces, or null.

    The id `a` stands for all of its variants, and `a#1` for that one alone.
    """
    whole = pc.index_in(overrides["id"], rows["id"])
    if overrides["name"].equals(overrides["id"]):  # no variants
        return overrides.append_column("target", whole)
    single = pc.index_in(overrides["id"], rows["name"])
    names = pc.if_else(pc.is_valid(whole), overrides["name"], overrides["id"])
    overrides = overrides.set_column(overrides.column_names.index("name"), "name", names)
    return overrides.append_column("target", pc.coalesce(whole, single))


def apply(rows: pa.Table, overrides: pa.Table) -> pa.Table:
    """`overrides` all have a target."""
    replaced = pc.or_(
        pc.is_in(rows["id"], overrides["id"]), pc.is_in(rows["name"], overrides["id"])
    ).to_numpy()
    overrides = select(overrides, np.argsort(overrides["target"].to_numpy(), kind="stable"))
    targets = overrides["target"].to_numpy()
    overrides = overrides.select(rows.column_names)
    blocks = []
    # A block at a time, which bounds the copies where overrides are dense.
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = rows.slice(start, _BLOCK_ROWS)
        kept = np.flatnonzero(~replaced[start : start + _BLOCK_ROWS])
        if len(kept) < len(block):
            first, last = np.searchsorted(targets, [start, start + _BLOCK_ROWS])
            sources = np.concatenate([kept, len(block) + np.arange(last - first)])
            order = np.argsort(np.concatenate([start + kept, targets[first:last]]), kind="stable")
            block = select(pa.concat_tables([block, overrides[first:last]]), sources[order])
        blocks.append(block)
    return pa.concat_tables(blocks)
