"""Whether a cache is up to date, without changing it."""

from typing import Any

from tensorkiln.core.status import Status
from tensorkiln.core.wording import counted, readable_bytes
from tensorkiln.store.counts import forecast
from tensorkiln.store.folder import Folder
from tensorkiln.store.guards import RebuildError, require_few_skipped
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.plan import Plan, pending_units
from tensorkiln.store.planner import plan_cache
from tensorkiln.store.publish import skipped_rows
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.update import fresh_plan


def cache_status(name: str, pipeline: Pipeline, settings: CacheSettings) -> Status:
    folder = Folder(settings.out)
    if plan := fresh_plan(pipeline, settings):
        return Status("fresh", counts=forecast(pipeline, folder, plan))
    try:
        plan = plan_cache(pipeline, settings, dry_run=True)
    except RebuildError as error:
        return rebuild_status(name, pipeline, settings, error)
    require_few_skipped(skipped_rows(folder, plan), plan.max_skipped)
    counts = forecast(pipeline, folder, plan)
    reasons = _reasons(pipeline, folder, plan, counts)
    if not reasons:
        return Status("fresh", counts=counts)
    remedy = f"tensorkiln backfill {name}"
    return Status("stale" if counts["version"] else "missing", reasons, remedy, counts)


def rebuild_status(
    name: str, pipeline: Pipeline, settings: CacheSettings, error: RebuildError
) -> Status:
    plan = plan_cache(pipeline, settings, rebuild=True, dry_run=True)
    counts = forecast(pipeline, Folder(settings.out), plan)
    reasons = ["the model or recipe changed", *error.differences, _cost(pipeline, counts)]
    remedy = f"tensorkiln backfill {name} --rebuild, or the job {name}_rebuild; or undo the change"
    return Status("stale", reasons, remedy, counts | {"needs_rebuild": True})


def _reasons(pipeline: Pipeline, folder: Folder, plan: Plan, counts: dict[str, Any]) -> list[str]:
    reasons = [f"{counts[how]:,} {how}" for how in ("added", "changed", "removed") if counts[how]]
    files = folder.record("head").get("files", {})
    sizes = folder.shard_sizes()
    reasons += [
        f"{name} is {'damaged' if name in sizes else 'missing'}"
        for name, size in files.items()
        if sizes.get(name) != size or name in plan.damaged
    ]
    if pending_units(folder, plan):
        reasons.append(_cost(pipeline, counts))
    if counts["version"] and not folder.catalogue(counts["version"]).exists():
        reasons.append("its catalogue is lost")
    if not reasons and (not counts["version"] or plan.index != folder.index.exists()):
        reasons.append("it has to be published again")
    return reasons


def _cost(pipeline: Pipeline, counts: dict[str, Any]) -> str:
    return (
        f"to do: encode {counted(counts['encoded'], pipeline.noun)} "
        f"({counted(counts['tokens'], 'tokens')}) and "
        f"write {counted(counts['shards'], 'shards')}, {readable_bytes(counts['bytes'])}"
    )
