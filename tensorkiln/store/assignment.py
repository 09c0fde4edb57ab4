"""Giving each wanted row its length, its unit, and the place that it can be copied from."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.core.records import Json
from tensorkiln.store import units
from tensorkiln.store.folder import Folder
from tensorkiln.store.inventory import Inventory
from tensorkiln.store.pipeline import Survey
from tensorkiln.store.plan import Plan, Unit, without_refused
from tensorkiln.store.rows import (
    MEASURE_COLUMNS,
    PLACE_COLUMNS,
    TEXT,
    Layout,
    Refusal,
    numbers,
    positions,
    same_rows,
    values,
)
from tensorkiln.store.settings import CacheSettings

_ASSIGNED = ["id", "key", "unit", *MEASURE_COLUMNS.names]


def known_rows(
    folder: Folder,
    survey: Survey,
    inventory: Inventory,
    earlier: Plan | None,
    settings: CacheSettings,
) -> pa.Table:
    """Rows that have a unit already: by the last plan, or else by a shard that holds them."""
    tables = [inventory.of(survey.identity), inventory.of(survey.identity, damaged=True)]
    if earlier and earlier.shard_size == settings.shard_size:
        # A refused row is tried again in a new unit, so that its neighbours are not rewritten.
        tables.insert(0, without_refused(folder, earlier))
    return pa.concat_tables(table.select(_ASSIGNED) for table in tables)


def assign(
    rows: pa.Table, known: pa.Table, survey: Survey, settings: CacheSettings, next_unit: int
) -> tuple[pa.Table, list[str]]:
    """Give each row its length, info and unit. Also say which rows could not be measured."""
    unit = numbers(known["unit"].take(same_rows(rows, known, "key")))
    measures = known.select(["key", *MEASURE_COLUMNS.names])
    measured = positions(rows, measures, "key")
    unseen = np.flatnonzero(np.array(measured.is_null()))
    fresh = rows.take(unseen)
    first = numbers(positions(fresh, fresh, "key")) == np.arange(len(fresh))
    reasons: dict[str, str] = {}
    if len(fresh):
        new, reasons = _measure(fresh.filter(first), survey)
        found = numbers(measured)
        found[unseen] = numbers(positions(fresh, new, "key"), -len(measures) - 1) + len(measures)
        measures, measured = pa.concat_tables([measures, new]), pa.array(found, mask=found < 0)
    for name in MEASURE_COLUMNS.names:
        rows = rows.append_column(name, measures[name].take(measured))

    # Repeats come last, so that the unit that encodes a key seldom keeps another waiting.
    encodes = np.zeros(len(rows), bool)
    encodes[unseen[first]] = True
    usable = np.array(measured.is_valid())
    loose = np.flatnonzero((unit < 0) & usable)
    queue = rows.take(loose).append_column("copy", pa.array(~encodes[loose]))
    order = pc.sort_indices(queue, [("copy", "ascending"), (survey.order, "ascending")])
    unit[loose[np.array(order)]] = units.cut(
        queue.take(order), survey.layout, settings.shard_size, next_unit
    )
    rows = rows.append_column("unit", pa.array(unit))
    if not reasons:
        return rows, []
    unusable = rows.filter(~usable).to_pylist()
    return rows.filter(usable), [f"{row['id']}: {reasons[row['key']]}" for row in unusable]


def _measure(rows: pa.Table, survey: Survey) -> tuple[pa.Table, dict[str, str]]:
    keys, lengths, infos, reasons = [], [], [], {}
    for key, measure in zip(values(rows["key"]), survey.measure(rows), strict=True):
        if isinstance(measure, Refusal):
            reasons[key] = measure.reason
        else:
            keys.append(key)
            lengths.append(measure[0])
            infos.append(measure[1])
    return pa.table([keys, lengths, infos], pa.schema([("key", TEXT), *MEASURE_COLUMNS])), reasons


def locate(
    rows: pa.Table, inventory: Inventory, identity: Json, layout: Layout
) -> tuple[pa.Table, dict[int, Unit], dict[str, int]]:
    """Add to rows with units where each can be copied from. Also their units, and those files."""
    sound = inventory.of(identity)
    own = same_rows(rows, sound, "unit", "key")
    usable = pa.concat_tables([sound, inventory.salvageable(identity, layout)])
    copies = own if not own.null_count else pc.coalesce(own, positions(rows, usable, "key"))
    for name in PLACE_COLUMNS.names:
        rows = rows.append_column(name, usable[name].take(copies))
    names = set(rows["file"].unique().drop_null().to_pylist()) - inventory.damaged.keys()
    files = {name: inventory.shards[name]["bytes"] for name in sorted(names)}
    encoding = units.encoding_rows(rows)
    rows = rows.append_column(
        "encoded_by", rows["unit"].take(pa.array(encoding, mask=encoding < 0))
    )
    return rows, units.describe(rows, encoding, np.array(own.is_valid()), layout), files
