"""A plan: how the wanted rows differ from a version, in units. And the receipts of built units."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from operator import itemgetter
from typing import Any

from tensorkiln.core.errors import KilnError
from tensorkiln.core.files.records import Json
from tensorkiln.core.sorting import Sorter
from tensorkiln.store.format import format1
from tensorkiln.store.format.catalogue import Totals
from tensorkiln.store.format.folder import DAMAGE, PLAN, SCRATCH, WORK, Folder
from tensorkiln.store.format.rows import Row, Spec
from tensorkiln.store.format.segments import Record, is_sound
from tensorkiln.store.format.tables import Layers, Table, newest, segment_names
from tensorkiln.store.format.versions import open_version
from tensorkiln.store.write import inventory
from tensorkiln.store.write.listing import Listing

READY, UNIT = "r ", "u "
"""A plan's table has each id that needs no building, with its row or None, and each unit's rows."""

Copy = Sequence[Any] | int | None
"""The file and places that a row's bytes can be copied from, or the unit that encodes them."""


@dataclass
class Unit:
    rows: int = 0
    tokens: int = 0
    bytes: int = 0
    encode_rows: int = 0
    encode_tokens: int = 0
    after: list[int] = field(default_factory=list)
    """The units that encode what this one copies."""


@dataclass(frozen=True)
class CachePlan:
    id: str
    spec: Spec
    published: str | None
    """The version that was current at the time."""
    base: str | None
    """The version that it changes. None where it lists every row, as for another model."""
    layers: Layers
    units: dict[int, Unit]
    """Those to build."""
    all_units: list[int]
    longest: int | None
    """The unit with the longest row to encode."""
    files: dict[str, int]
    """The sizes of the shards that it counts on, beside the base's."""
    damaged: list[str]
    """The shards that it knows to be damaged or gone."""
    totals: Totals
    changes: dict[str, int]
    """Ids `added`, `changed` and `removed`, against `published`."""
    removed_from: dict[str, int]
    """The count of removed ids, by the file that listed them."""
    shard_size: int | None
    index: bool
    inputs: str = ""
    """A digest of the settings and stamps that it was made from."""
    listing: Listing | None = None
    counts: dict[str, int] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    """What the sources left out."""
    retry: list[str] = field(default_factory=list)
    bad: dict[str, str] = field(default_factory=dict)
    """Id -> why it has no new tensor. Publishing adds those that the encoder refused."""
    max_skipped: int | None = None
    """None where no row may be skipped."""
    max_removed: int | None = None
    prune: bool = False
    result: str | None = None
    """The version that it became. It is set just before the commit."""

    def kept(self) -> int:
        """The ids that the sources lack, or that were skipped."""
        return max(self.totals.rows - (self.listing.rows if self.listing else 0) + len(self.bad), 0)


@dataclass(frozen=True)
class Receipt:
    """What building a unit did."""

    unit: int
    file: str | None
    """None where every row was refused."""
    file_bytes: int
    encoded: int
    copied: int
    tokens: int
    seconds: float
    encoder_loaded_at: float | None
    finished_at: float
    encoder: Json
    checked: bool
    bad: dict[str, str]


def unit_key(unit: int) -> str:
    return f"{UNIT}{unit:012d}"


def unit_rows(table: Table, unit: int) -> list[tuple[Row, Copy]]:
    _, rows = table.get(unit_key(unit)) or ("", ())
    return [(Row._make(row), copy) for row, copy in rows]


def ready_changes(table: Table) -> Iterator[tuple[str, Row | None]]:
    """Sorted by id. None is a removal."""
    return ((key[len(READY) :], row and Row._make(row)) for key, row in table.records(READY))


def changes_of(folder: Folder, plan: CachePlan) -> Iterator[tuple[str, Row | None]]:
    table = Table(folder, plan.layers)
    rows = (row for unit in plan.units for row, _ in unit_rows(table, unit))
    return chain(ready_changes(table), ((row.id, row) for row in rows))


def planned_rows(folder: Folder, plan: CachePlan) -> Iterator[Row]:
    """All wanted rows, by id."""
    base = open_version(folder, plan.result or plan.base)
    changes: Sorter[Record] = Sorter(itemgetter(0))
    for id, row in changes_of(folder, plan):
        changes.add((id, row), len(row.source) if row else 0)
    rows = newest([changes, ((row.id, row) for row in base.rows()) if base else ()])
    return (record[1] for record in rows if record[1])


def write_plan(folder: Folder, plan: CachePlan) -> None:
    parts = {"spec": vars(plan.spec), "totals": plan.totals.stored()}
    parts["units"] = {str(number): vars(unit) for number, unit in plan.units.items()}
    folder.write_record(PLAN, vars(plan) | parts | {"listing": plan.listing and vars(plan.listing)})
    sweep_scratch(folder, plan)


def sweep_scratch(folder: Folder, plan: CachePlan | None) -> None:
    """Delete the segments that neither the stored plan nor the inventory has."""
    needed = segment_names(inventory.stored_layers(folder))
    if plan:
        needed |= segment_names(plan.layers, plan.listing.layers if plan.listing else ())
    folder.delete(set(folder.names_in(SCRATCH)) - needed)


def read_plan(folder: Folder, *, verify: bool = False) -> CachePlan | None:
    """With `verify`, also None where its rows are damaged."""
    if not (stored := folder.record(PLAN)):
        return None
    if verify and not all(is_sound(folder, name) for name in segment_names(stored["layers"])):
        return read_plan(folder, verify=True) if folder.record(PLAN) != stored else None
    stored["units"] = {int(number): Unit(**unit) for number, unit in stored["units"].items()}
    stored["listing"] = stored["listing"] and Listing(**stored["listing"])
    stored.update(spec=Spec.of_json(stored["spec"]), totals=Totals(**stored["totals"]))
    return CachePlan(**stored)


def last_run(folder: Folder) -> CachePlan | format1.LastRun | None:
    return read_plan(folder) or format1.last_run(folder)


def required_plan(folder: Folder) -> CachePlan:
    if plan := read_plan(folder, verify=True):
        return plan
    raise KilnError(f"{folder.root} has no plan, or a damaged one. Run again.")


def is_committed(folder: Folder, plan: CachePlan) -> bool:
    return plan.result is not None and plan.result == folder.current()


def write_receipt(folder: Folder, plan: CachePlan, receipt: Receipt) -> None:
    folder.write_record(f"{WORK}{plan.id}-{receipt.unit}.json", asdict(receipt))


def read_receipt(folder: Folder, plan: CachePlan, unit: int) -> Receipt | None:
    """None unless this plan built the unit and its shard is there, whole."""
    if not (record := folder.record(f"{WORK}{plan.id}-{unit}.json")):
        return None
    receipt = Receipt(**record)
    if receipt.file is None:
        return receipt
    found = folder.storage.stat(receipt.file)
    whole = found and found.size == receipt.file_bytes
    return receipt if whole and not folder.exists(DAMAGE + receipt.file) else None


def noted_units(folder: Folder, plan: CachePlan) -> set[int]:
    """Those with a receipt. Listing also makes NFS forget that a new one was absent."""
    names = (name for name in folder.storage.list(WORK) if name.startswith(f"{plan.id}-"))
    return {int(name.partition("-")[2].removesuffix(".json")) for name in names}


def receipts(folder: Folder, plan: CachePlan) -> list[Receipt]:
    """`read_receipt` for all units, with two listings in place of two looks at each shard."""
    names = [f"{WORK}{plan.id}-{unit}.json" for unit in sorted(noted_units(folder, plan))]
    if not (found := [Receipt(**one) for one in folder.each(folder.record, names) if one]):
        return []
    stats, damaged = folder.storage.list(""), folder.storage.list(DAMAGE)
    sizes = {name: one.size for name, one in stats.items() if name not in damaged}
    return [one for one in found if one.file is None or sizes.get(one.file) == one.file_bytes]


def pending_units(folder: Folder, plan: CachePlan) -> list[int]:
    if plan.result:
        return []
    return sorted(plan.units.keys() - {receipt.unit for receipt in receipts(folder, plan)})


def bad_rows(folder: Folder, plan: CachePlan) -> dict[str, str]:
    """Id -> why measuring or encoding gave it no tensor."""
    built = [] if plan.result else receipts(folder, plan)
    return plan.bad | {id: why for receipt in built for id, why in receipt.bad.items()}


def skipped_inputs(folder: Folder, plan: CachePlan) -> list[str]:
    return plan.skipped + [f"{id}: {why}" for id, why in sorted(bad_rows(folder, plan).items())]
