"""Whether a cache is up to date, without changing it."""

import shlex

from tensorkiln.core.status import Status
from tensorkiln.core.wording import counted, readable_bytes
from tensorkiln.store.format.folder import HEAD, Folder
from tensorkiln.store.format.index import index_is_current
from tensorkiln.store.format.versions import open_version
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.update import fresh_plan
from tensorkiln.store.write.counts import Counts, forecast, skip_warnings
from tensorkiln.store.write.guards import RebuildError, require_few_skipped
from tensorkiln.store.write.plan import CachePlan, is_committed, pending_units, skipped_inputs
from tensorkiln.store.write.planner import plan_cache
from tensorkiln.store.write.recovery import restore, restore_records


def cache_status(
    name: str, pipeline: Pipeline, settings: CacheSettings, *, rebuild: bool = False
) -> Status:
    """With `rebuild`, another model or recipe needs no decision."""
    folder = Folder(settings.out, dry=True)
    plan, current = fresh_plan(pipeline, settings), open_version(folder, folder.current())
    damage = restore(folder, current, thorough=True) if current else ([], [])
    damaged = [*restore_records(folder), *damage[0], *damage[1]]
    if plan and not damaged:
        return Status("fresh", skip_warnings(folder, plan), counts=forecast(pipeline, folder, plan))
    try:
        plan = plan_cache(pipeline, settings, dry_run=True)
    except RebuildError as error:
        return _rebuild_status(name, pipeline, settings, error, accepted=rebuild)
    require_few_skipped(folder, skipped_inputs(folder, plan), plan.max_skipped)
    counts = forecast(pipeline, folder, plan)
    reasons = _reasons(pipeline, folder, plan, counts)
    if damaged or (folder.exists(HEAD) and not current):
        why = "its catalogue is lost or damaged" + (f" ({', '.join(damaged)})" if damaged else "")
        remedy = shlex.join(["tensorkiln", "cache", "repair", str(settings.out)])
        return Status("stale", [why, *reasons], remedy, counts)
    if not reasons:
        return Status("fresh", skip_warnings(folder, plan), counts=counts)
    reasons += skip_warnings(folder, plan)
    remedy = f"tensorkiln backfill {name}"
    return Status("stale" if counts["version"] else "missing", reasons, remedy, counts)


def rebuild_cost(pipeline: Pipeline, settings: CacheSettings) -> tuple[str, Counts]:
    plan = plan_cache(pipeline, settings, rebuild=True, dry_run=True)
    counts = forecast(pipeline, Folder(settings.out), plan)
    return _cost(pipeline, counts), counts


def _rebuild_status(
    name: str, pipeline: Pipeline, settings: CacheSettings, error: RebuildError, *, accepted: bool
) -> Status:
    cost, counts = rebuild_cost(pipeline, settings)
    reasons = ["the model or recipe changed", *error.differences, f"to do: {cost}"]
    if accepted:
        return Status("stale", reasons, f"tensorkiln backfill {name}", counts)
    remedy = f"tensorkiln backfill {name} --rebuild, or the job {name}_rebuild; or undo the change"
    return Status("stale", reasons, remedy, counts | {"needs_rebuild": True})


def _reasons(pipeline: Pipeline, folder: Folder, plan: CachePlan, counts: Counts) -> list[str]:
    reasons = [f"{counts[how]:,} {how}" for how in ("added", "changed", "removed") if counts[how]]
    current = open_version(folder, counts["version"])
    reasons += [
        f"{name} is {'damaged' if folder.exists(name) else 'missing'}"
        for name in ([] if is_committed(folder, plan) else plan.damaged)
        if current and name in current.files
    ]
    if pending_units(folder, plan):
        reasons.append(f"to do: {_cost(pipeline, counts)}")
    indexed = current and index_is_current(folder, current.version, wanted=plan.index)
    if not reasons and (not indexed or plan.result not in (None, counts["version"])):
        reasons.append("it has to be published again")
    return reasons


def _cost(pipeline: Pipeline, counts: Counts) -> str:
    return (
        f"encode {counted(counts['encoded'], pipeline.noun)} "
        f"({counted(counts['tokens'], 'tokens')}) and "
        f"write {counted(counts['shards'], 'shards')}, {readable_bytes(counts['bytes'])}"
    )
