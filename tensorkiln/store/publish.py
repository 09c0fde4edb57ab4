"""Publish: commit a plan's rows as a version, with one rename. It needs no model."""

import time

import pyarrow as pa

from tensorkiln.core.checks import Check, require_passed
from tensorkiln.core.errors import KilnError
from tensorkiln.core.wording import some
from tensorkiln.store import guards
from tensorkiln.store.catalogue import Catalogue, read_catalogue, version_of, write_catalogue
from tensorkiln.store.folder import Folder
from tensorkiln.store.index import export_index, index_is_current
from tensorkiln.store.inventory import take_inventory
from tensorkiln.store.plan import Plan, read_plan, refused_rows, without_refused
from tensorkiln.store.rows import PLACE_COLUMNS, same_rows


def is_published(folder: Folder, plan: Plan) -> bool:
    head = folder.record("head")
    return (
        head.get("plan") == plan.id
        and read_catalogue(folder, head["version"]) is not None
        and index_is_current(folder, head["version"], wanted=plan.index)
    )


def publish(folder: Folder, plan: Plan) -> Catalogue:
    """The caller holds the lock."""
    stored = read_plan(folder)
    if stored is None or stored.id != plan.id:
        raise KilnError(f"{folder.root} was planned again since this run began. Run again.")
    head = folder.record("head")
    committed = head["version"] if head.get("plan") == plan.id else None
    catalogue = read_catalogue(folder, committed, verify=True)
    if catalogue is None:
        catalogue = catalogue_of(folder, plan, save=True)
        commit_version(folder, catalogue, plan)
    if not index_is_current(folder, catalogue.version, wanted=plan.index):
        export_index(folder, catalogue, wanted=plan.index)
    return catalogue


def catalogue_of(folder: Folder, plan: Plan, *, save: bool) -> Catalogue:
    """The plan's rows, each at its place in a sound shard. A missing row is an error."""
    full_list = folder.kiln / "unusable.txt" if save else None
    guards.require_few_skipped(skipped_rows(folder, plan), plan.max_skipped, full_list)
    rows = without_refused(folder, plan)
    if not len(rows):
        raise KilnError(f"Nothing is left to publish in {folder.root}. Mend the inputs.")
    inventory = take_inventory(folder, save=save)
    sound = inventory.of(plan.identity)
    places = same_rows(rows, sound, "unit", "key")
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


def store_catalogue(folder: Folder, catalogue: Catalogue) -> None:
    # Readers lock this file, so a sound one stays.
    if read_catalogue(folder, catalogue.version, verify=True) is None:
        write_catalogue(folder, catalogue)


def commit_version(folder: Folder, catalogue: Catalogue, plan: Plan | None) -> None:
    store_catalogue(folder, catalogue)
    head, kept = folder.record("head"), set(folder.versions())
    retired = {name: at for name, at in head.get("retired", {}).items() if name in kept}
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
    return Check.of_offenders("every_id_present", ids, detail)
