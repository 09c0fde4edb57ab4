"""Publish: commit a built plan as a version. It needs no model."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

from tensorkiln.core.checks import Check, require_passed
from tensorkiln.core.errors import KilnError
from tensorkiln.core.progress import tracked
from tensorkiln.core.sorting import Sorter
from tensorkiln.core.wording import some
from tensorkiln.store.format import format1
from tensorkiln.store.format.catalogue import Catalogue, Tally
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.index import export_index, index_is_current
from tensorkiln.store.format.rows import Row
from tensorkiln.store.format.shards import read_shard
from tensorkiln.store.format.tables import Table
from tensorkiln.store.format.versions import derive, open_version, write_manifest
from tensorkiln.store.write import guards
from tensorkiln.store.write.commit import commit
from tensorkiln.store.write.inventory import Inventory
from tensorkiln.store.write.plan import (
    CachePlan,
    bad_rows,
    is_committed,
    read_plan,
    ready_changes,
    receipts,
    skipped_inputs,
    unit_rows,
    write_plan,
)
from tensorkiln.store.write.recovery import restore, restore_records


def is_published(folder: Folder, plan: CachePlan) -> bool:
    """Whether this plan's version is current, with every record of it in place."""
    stored, dry = plan if plan.result else read_plan(folder), Folder(folder.root, dry=True)
    if not (stored and stored.id == plan.id and is_committed(folder, stored)):
        return False
    catalogue = open_version(folder, stored.result)
    return (
        catalogue is not None
        and not (restore_records(dry) or any(restore(dry, catalogue, thorough=False)))
        and index_is_current(folder, catalogue.version, wanted=plan.index)
    )


def publish(folder: Folder, plan: CachePlan) -> Catalogue:
    """The caller holds the lease."""
    stored = read_plan(folder)
    if stored is None or stored.id != plan.id:
        raise KilnError(f"{folder.root} was planned again since this run began. Run again.")
    if (catalogue := open_version(folder, stored.result)) is None:
        if stored.result:
            raise KilnError(f"{folder.root} lost its catalogue since this run began. Run again.")
        guards.require_few_skipped(
            folder, skipped_inputs(folder, plan), plan.max_skipped, save=True
        )
        changes, bad = _changes_after_refusals(folder, plan), bad_rows(folder, plan)
        catalogue = store_version(folder, plan)
        done = replace(
            plan, result=catalogue.version, totals=catalogue.totals, changes=changes, bad=bad
        )
        write_plan(folder, replace(done, layers=[], files={}))
    if catalogue.version != folder.current():
        commit(folder, catalogue, plan.published)
        folder.delete(format1.leftovers(folder))
    if not index_is_current(folder, catalogue.version, wanted=plan.index):
        export_index(folder, catalogue, wanted=plan.index)
    return catalogue


def store_version(folder: Folder, plan: CachePlan) -> Catalogue:
    """Write the plan's catalogue, with each row in a sound shard. A missing row is an error."""
    base, inventory = open_version(folder, plan.base), Inventory(folder)
    if plan.base and not base:
        raise KilnError(f"{folder.root} lost its catalogue since this run began. Run again.")
    bad = bad_rows(folder, plan)
    table, built = Table(folder, plan.layers), _built_rows(folder, plan)

    def changes() -> Iterator[tuple[str, Row | None, Row | None]]:
        """Each id that changes, with its old row and its new one."""
        for id, row in heapq.merge(ready_changes(table), built, key=itemgetter(0)):
            old = base.get(id) if base else None
            if row and not row.file and id in bad:
                row = old if old and _outlasts_refusal(plan, old) else None
            if row != old:
                yield id, old, row

    tally, count = Tally(plan.spec, base), 0
    for _, old, row in tracked("Checking", changes(), len(built)):
        count += 1
        if old:
            tally.count(old, -1)
        if row:
            tally.count(row, file_bytes=inventory.sizes.get(row.file, 0))
    if not tally.totals.rows:
        raise KilnError(f"Nothing is left to publish in {folder.root}. Fix the inputs.")
    if unsound := {name for name in tally.shards if not inventory.is_sound(name)}:
        kept = (row for row in base.rows() if row.file in unsound) if base else ()
        missing = {row.id: row for row in kept} | {id: row for id, _, row in changes()}
        rows = [row for row in missing.values() if row and row.file in unsound]
        require_passed(f"{folder.root} was not published:", [_completeness(rows)])

    # Readers pin a version's files, so sound ones stay.
    existing = open_version(folder, tally.version)
    if existing and not restore(folder, existing, thorough=False).lost:
        return existing
    records = (row or [id] for id, _, row in tracked("Publishing", changes(), count))
    manifest = derive(folder, base, records, count, tally)
    write_manifest(folder, manifest)
    return manifest


def _outlasts_refusal(plan: CachePlan, old: Row) -> bool:
    """A skipped input counts as missing from the sources, so its last good row stays."""
    return plan.base is not None and not plan.prune and old.file not in plan.damaged


def _changes_after_refusals(folder: Folder, plan: CachePlan) -> dict[str, int]:
    """The plan counted on the rows that the encoder then refused, and so did its guard."""
    changes, removed_from = Counter(plan.changes), Counter(plan.removed_from)
    published, table = open_version(folder, plan.published), Table(folder, plan.layers)
    same_identity = published and published.spec.identity == plan.spec.identity
    for receipt in (receipt for receipt in receipts(folder, plan) if receipt.bad):
        for row in (row for row, _ in unit_rows(table, receipt.unit) if row.id in receipt.bad):
            old = published.get(row.id) if published else None
            changes["changed" if old else "added"] -= not (
                old and same_identity and old.key == row.key
            )
            if old and not _outlasts_refusal(plan, old):
                changes["removed"] += 1
                removed_from[old.origin or ""] += 1
    guards.require_few_removed(folder, removed_from, len(published or ()), plan.max_removed)
    return dict(changes)


def _built_rows(folder: Folder, plan: CachePlan) -> Sorter[tuple[str, Row | None]]:
    """The units' rows, each at the place that its shard's header gives, if it has one."""
    rows: Sorter[tuple[str, Row | None]] = Sorter(itemgetter(0))
    table, files = (
        Table(folder, plan.layers),
        {one.unit: one.file for one in receipts(folder, plan)},
    )
    shards = folder.each(
        lambda file: read_shard(folder, file) if file else None, map(files.get, plan.units)
    )
    built = zip(plan.units, shards, strict=True)
    for unit, shard in tracked("Collecting", built, len(plan.units), "shards"):
        places = {row.id: row[8:] for row in shard.rows} if shard else {}
        for row, _ in unit_rows(table, unit):
            rows.add((row.id, Row._make(row[:8] + places.get(row.id, ("", ())))), len(row.source))
    return rows


def _completeness(missing: list[Row]) -> Check:
    ids, units = sorted(row.id for row in missing), sorted({row.unit for row in missing})
    detail = f"no sound shard holds {some(ids)}. Run again to build units {some(units)}."
    return Check.of_offenders("every_id_present", ids, detail)
