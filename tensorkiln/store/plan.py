"""A plan: the wanted rows, each in its unit, and the receipts of the units built for it."""

from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.core.errors import KilnError
from tensorkiln.store.arrow_files import map_table, write_table
from tensorkiln.store.folder import Folder
from tensorkiln.store.rows import TEXT, Layout


@dataclass(frozen=True)
class Unit:
    rows: int
    tokens: int
    bytes: int
    stored: bool
    """Whether all its rows were in place when the plan was made."""
    encode_rows: int
    encode_tokens: int
    after: list[int]
    """The units that encode what this one copies."""


@dataclass(frozen=True)
class Plan:
    rows: pa.Table
    """Sorted by id. `file`, `offset` and `checksum` say where a row's key can be copied from."""
    id: str
    inputs: str
    """A digest of the settings and stamps that it was made from."""
    base: str | None
    """The version that was published at the time."""
    pipeline: str
    identity: dict[str, Any]
    job: dict[str, Any]
    layout: Layout
    units: dict[int, Unit]
    next_unit: int
    shard_size: int | None
    files: dict[str, int]
    """The sizes of the shards that it counts on."""
    damaged: list[str]
    """The shards that it knows to be damaged."""
    changes: dict[str, int]
    """Ids `added`, `changed` and `removed`, against `base`."""
    counts: dict[str, int]
    skipped: list[str]
    max_skipped: int | None
    """None where no row may be skipped."""
    index: bool


@dataclass(frozen=True)
class Receipt:
    """What building a unit did."""

    plan: str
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
    encoder: dict[str, Any] = field(default_factory=dict)
    check: dict[str, Any] | None = None
    refused: dict[str, str] = field(default_factory=dict)
    """Id -> why it has no tensor."""


def write_plan(folder: Folder, plan: Plan) -> None:
    about = {name: value for name, value in vars(plan).items() if name != "rows"}
    about["layout"] = asdict(plan.layout)
    about["units"] = {number: vars(unit) for number, unit in plan.units.items()}
    write_table(folder.plan, plan.rows, about, folder.staging)


def read_plan(folder: Folder, *, verify: bool = False) -> Plan | None:
    mapped = map_table(folder.plan, verify=verify)
    if mapped is None:
        return None
    rows, about = mapped
    units = {int(number): Unit(**unit) for number, unit in about["units"].items()}
    about.update(layout=Layout(**about["layout"]), units=units)
    return Plan(rows, **about)


def required_plan(folder: Folder) -> Plan:
    plan = read_plan(folder, verify=True)
    if plan is None:
        raise KilnError(f"{folder.root} has no plan, or a damaged one. Run again.")
    return plan


def write_receipt(folder: Folder, receipt: Receipt) -> None:
    folder.write_record(f"work/{receipt.plan}-{receipt.unit}", asdict(receipt))


def read_receipt(folder: Folder, plan: Plan, unit: int) -> Receipt | None:
    """None unless this plan built the unit and its shard is there, whole."""
    record = folder.record(f"work/{plan.id}-{unit}")
    if not record:
        return None
    receipt = Receipt(**record)
    if receipt.file is None:
        return receipt
    path = folder.root / receipt.file
    whole = path.exists() and path.stat().st_size == receipt.file_bytes
    return receipt if whole and not (folder.damage / receipt.file).exists() else None


def pending_units(folder: Folder, plan: Plan) -> list[int]:
    if folder.record("head").get("plan") == plan.id:
        return []
    return [
        number
        for number, unit in plan.units.items()
        if not unit.stored and read_receipt(folder, plan, number) is None
    ]


def receipts(folder: Folder, plan: Plan) -> list[Receipt]:
    numbers = (number for number, unit in plan.units.items() if not unit.stored)
    return [receipt for number in numbers if (receipt := read_receipt(folder, plan, number))]


def refused_rows(folder: Folder, plan: Plan) -> dict[str, str]:
    """Id -> why the encoder gave it no tensor."""
    return {id: why for receipt in receipts(folder, plan) for id, why in receipt.refused.items()}


def without_refused(folder: Folder, plan: Plan) -> pa.Table:
    refused = pa.array(list(refused_rows(folder, plan)), TEXT)
    if not len(refused):
        return plan.rows
    return plan.rows.filter(pc.invert(pc.is_in(plan.rows["id"], refused)))
