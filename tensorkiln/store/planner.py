"""Plan: compare what is wanted with what is stored, and list the missing work as units."""

import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.core.atomic import remove
from tensorkiln.core.errors import InputError
from tensorkiln.core.fingerprint import Digests, digest_json
from tensorkiln.core.hub import model_stamps
from tensorkiln.core.records import Json
from tensorkiln.store import guards
from tensorkiln.store.assignment import assign, known_rows, locate
from tensorkiln.store.catalogue import Catalogue
from tensorkiln.store.folder import Folder
from tensorkiln.store.inventory import take_inventory, unsound_files, unused_unit
from tensorkiln.store.pipeline import Memory, Pipeline, Survey
from tensorkiln.store.plan import Plan, read_plan, write_plan
from tensorkiln.store.recovery import published_catalogue
from tensorkiln.store.rows import (
    SOURCE_COLUMNS,
    numbers,
    positions,
)
from tensorkiln.store.settings import CacheSettings


def inputs_digest(pipeline: Pipeline, settings: CacheSettings) -> str:
    chosen = settings.model_dump(mode="json", exclude={"out", *settings.compute_fields})
    stamps = pipeline.stamps(settings), model_stamps(settings.model)
    return digest_json([pipeline.name, chosen, stamps])


def current_plan(folder: Folder, inputs: str, *, verify: bool = False) -> Plan | None:
    """The stored plan, if nothing that it rests on has changed. Reads stamps and sizes only."""
    plan = read_plan(folder, verify=verify)
    if plan is None or plan.inputs != inputs:
        return None
    files, head = plan.files, folder.record("head")
    if head.get("plan") == plan.id:
        files = head["files"]
    elif head.get("version") != plan.base:
        return None
    return None if unsound_files(folder, files) else plan


def plan_cache(
    pipeline: Pipeline, settings: CacheSettings, *, rebuild: bool = False, dry_run: bool = False
) -> Plan:
    """The plan for these settings, made anew only if need be. The caller holds the lock."""
    folder = Folder(settings.out)
    # Taken first: a source that changes from here on makes this plan stale, never wrong.
    inputs = inputs_digest(pipeline, settings)
    published = published_catalogue(folder, restore=not dry_run)
    whole = published is None or published.files
    if whole and (plan := current_plan(folder, inputs, verify=True)):
        return plan

    earlier = read_plan(folder, verify=True)
    latest = earlier or published
    if latest and latest.pipeline != pipeline.name:
        raise InputError(f"{folder.root} is a cache of {latest.pipeline}. Choose another folder.")
    survey = take_survey(pipeline, settings, latest.job if latest else {}, dry_run=dry_run)
    # A plan that already has this identity is a rebuild that was asked for and not finished.
    resumes = earlier and earlier.identity == survey.identity
    if published and published.identity != survey.identity and not (rebuild or resumes):
        found = [
            *guards.differences(_model_of(published.job), _model_of(survey.job)),
            *guards.differences(published.identity, survey.identity),
        ]
        raise guards.RebuildError(settings, found)
    return make_plan(pipeline, settings, survey, inputs, published, earlier, dry_run=dry_run)


def _model_of(job: Json) -> Json:
    """No part of the identity, but it tells people more than the digests that are."""
    model = job.get("model") or {}
    return {"model": model.get("name"), "commit": model.get("commit")}


def take_survey(pipeline: Pipeline, settings: CacheSettings, job: Json, *, dry_run: bool) -> Survey:
    folder = Folder(settings.out)
    known = folder.record("digests").get("files")
    memory = Memory(job, Digests(known), folder.kiln / pipeline.name, writable=not dry_run)
    survey = pipeline.survey(settings, memory)
    # At once: hashing may have taken hours, and a guard may yet stop this run.
    if not dry_run and memory.digests.seen != known:
        folder.write_record("digests", {"files": memory.digests.seen})
    return survey


def make_plan(
    pipeline: Pipeline,
    settings: CacheSettings,
    survey: Survey,
    inputs: str,
    published: Catalogue | None,
    earlier: Plan | None,
    *,
    dry_run: bool,
) -> Plan:
    folder = Folder(settings.out)
    inventory = take_inventory(folder, save=not dry_run)
    next_unit = unused_unit(folder, inventory, earlier)
    resumable = earlier if earlier and earlier.identity == survey.identity else None
    known = known_rows(folder, survey, inventory, resumable, settings)
    rows = _wanted(survey, published, settings)
    kept = len(rows) - len(survey.rows)
    rows, refused = assign(rows, known, survey, settings, next_unit)
    pa.default_memory_pool().release_unused()
    max_skipped = settings.max_skipped if settings.on_error == "skip" else None
    if survey.refuse_early:
        guards.require_few_skipped(survey.skipped + refused, max_skipped)
    rows, described, files = locate(rows, inventory, survey.identity, survey.layout)
    plan = Plan(
        rows=rows,
        id=uuid.uuid4().hex,
        inputs=inputs,
        base=folder.record("head").get("version"),
        pipeline=pipeline.name,
        identity=survey.identity,
        job=survey.job,
        layout=survey.layout,
        units=described,
        next_unit=max(next_unit, max(described, default=-1) + 1),
        shard_size=settings.shard_size,
        files=files,
        damaged=sorted(inventory.damaged),
        changes=_changes(rows, survey, published, settings),
        counts=survey.counts | {"kept": kept},
        skipped=survey.skipped + refused,
        max_skipped=max_skipped,
        index=not settings.skip_index,
    )
    if not dry_run:
        install_plan(folder, plan)
    return plan


def install_plan(folder: Folder, plan: Plan) -> None:
    """Make this the plan that workers build."""
    write_plan(folder, plan)
    remove(folder.work)


def _wanted(survey: Survey, published: Catalogue | None, settings: CacheSettings) -> pa.Table:
    rows = survey.rows.select(SOURCE_COLUMNS.names).cast(SOURCE_COLUMNS)
    rows = rows.set_column(3, "origin", rows["origin"].dictionary_encode())
    if published and not settings.prune:
        old = published.rows.select(SOURCE_COLUMNS.names)
        rows = pa.concat_tables([rows, old.filter(positions(old, rows, "id").is_null())])
    return rows.sort_by("id")


def _changes(
    rows: pa.Table, survey: Survey, published: Catalogue | None, settings: CacheSettings
) -> dict[str, int]:
    if published is None:
        return {"added": len(rows), "changed": 0, "removed": 0}
    old = published.rows
    before = positions(rows, old, "id")
    kept = len(rows) - before.null_count
    if kept < len(old):
        gone = np.ones(len(old), bool)
        gone[numbers(before.drop_null())] = False
        guards.require_few_removed(settings, old.select(["origin"]).filter(gone), len(old))
    edited = pc.sum(pc.not_equal(rows["key"], old["key"].take(before))).as_py() or 0
    changed = edited if published.identity == survey.identity else kept
    return {"added": len(rows) - kept, "changed": changed, "removed": len(old) - kept}
