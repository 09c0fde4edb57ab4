"""Publish: commit a plan's rows as a version, with one rename. It needs no model."""

import json
import time
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.core.atomic import replacing
from tensorkiln.core.checks import Check, require_passed
from tensorkiln.core.errors import KilnError, some
from tensorkiln.core.fingerprint import stamp
from tensorkiln.store import guards
from tensorkiln.store.catalogue import Catalogue, read_catalogue, version_of, write_catalogue
from tensorkiln.store.folder import Folder
from tensorkiln.store.inventory import take_inventory
from tensorkiln.store.plan import Plan, read_plan, refused_rows
from tensorkiln.store.rows import PLACE_COLUMNS, TEXT, positions, values

_INDEX_ROWS_AT_ONCE = 65_536


def is_published(folder: Folder, plan: Plan) -> bool:
    head = folder.record("head")
    return (
        head.get("plan") == plan.id
        and read_catalogue(folder, head["version"]) is not None
        and _index_is_current(folder, head["version"], wanted=plan.index)
    )


def publish(folder: Folder, plan: Plan) -> Catalogue:
    """The caller holds the lock."""
    stored = read_plan(folder)
    if stored is None or stored.id != plan.id:
        raise KilnError(f"{folder.root} was planned again since this run began. Run again.")
    head = folder.record("head")
    catalogue = read_catalogue(folder, head["version"]) if head.get("plan") == plan.id else None
    if catalogue is None:
        catalogue = catalogue_of(folder, plan, save=True)
        commit_version(folder, catalogue, plan)
    if not _index_is_current(folder, catalogue.version, wanted=plan.index):
        _export_index(folder, catalogue, wanted=plan.index)
    return catalogue


def catalogue_of(folder: Folder, plan: Plan, *, save: bool) -> Catalogue:
    """The plan's rows, each at its place in a sound shard. A missing row is an error."""
    rows, refused = plan.rows, refused_rows(folder, plan)
    guards.require_few_skipped(skipped_rows(folder, plan), plan.max_skipped)
    if refused:
        rows = rows.filter(pc.invert(pc.is_in(rows["id"], pa.array(list(refused), TEXT))))
    if not len(rows):
        raise KilnError(f"Nothing is left to publish in {folder.root}. Mend the inputs.")
    inventory = take_inventory(folder, save=save)
    sound = inventory.of(plan.identity)
    places = positions(rows, sound, "unit", "key", "id")
    missing = rows.select(["id", "unit"]).filter(places.is_null())
    require_passed(f"{folder.root} was not published:", [_completeness(missing)])
    rows = rows.drop_columns(PLACE_COLUMNS.names)
    for name in PLACE_COLUMNS.names:
        rows = rows.append_column(name, sound[name].take(places))
    names = sorted(rows["file"].unique().to_pylist())
    files = {name: inventory.shards[name]["bytes"] for name in names}
    version = version_of(rows, plan.identity)
    return Catalogue(rows, version, plan.pipeline, plan.identity, plan.job, plan.layout, files)


def skipped_rows(folder: Folder, plan: Plan) -> list[str]:
    return plan.skipped + [f"{id}: {why}" for id, why in refused_rows(folder, plan).items()]


def commit_version(folder: Folder, catalogue: Catalogue, plan: Plan | None) -> None:
    # Readers lock this file, so one that is there stays.
    if read_catalogue(folder, catalogue.version) is None:
        write_catalogue(folder, catalogue)
    head = folder.record("head")
    retired = head.get("retired", {})
    if "version" in head:
        retired[head["version"]] = time.time()
    retired.pop(catalogue.version, None)
    folder.write_record(
        "head",
        {
            "version": catalogue.version,
            "plan": plan.id if plan else None,
            "next_unit": max(head.get("next_unit", 0), plan.next_unit if plan else 0),
            "retired": retired,
            "files": catalogue.files,
        },
    )


def _completeness(missing: pa.Table) -> Check:
    ids, units = missing["id"].to_pylist(), sorted(missing["unit"].unique().to_pylist())
    detail = f"no sound shard holds {some(ids)}. Run again to build units {some(units)}."
    return Check("every_id_present", not ids, detail if ids else "", len(ids), 0, ids)


def _index_is_current(folder: Folder, version: str, *, wanted: bool) -> bool:
    now = stamp(folder.index)
    return folder.record("index") == {"version": version, "stamp": now} if wanted else now is None


def _export_index(folder: Folder, catalogue: Catalogue, *, wanted: bool) -> None:
    if not wanted:
        folder.index.unlink()  # it would describe an older version
        return
    entries = zip(values(catalogue.rows["id"]), values(catalogue.rows["file"]), strict=True)
    with replacing(folder.index, folder.staging) as temporary, temporary.open("w") as file:
        opening = "{"
        while chunk := dict(islice(entries, _INDEX_ROWS_AT_ONCE)):
            file.write(opening + json.dumps(chunk)[1:-1])
            opening = ", "
        file.write("}\n")
    folder.write_record("index", {"version": catalogue.version, "stamp": stamp(folder.index)})
