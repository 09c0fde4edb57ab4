"""The jobs of an embedding cache, and the order in which they run."""

from collections.abc import Collection, Sequence
from functools import partial

import dagster as dg

from tensorkiln.assets.cache_steps import CacheSteps
from tensorkiln.assets.caches import cache_assets
from tensorkiln.assets.instance import partition_keys, shown
from tensorkiln.embedders import Embedder
from tensorkiln.jobs.workflow import (
    PLANNED,
    REBUILD,
    Counts,
    Run,
    Workflow,
    asset_job,
    keys_between,
    plan_job,
    range_tags,
)
from tensorkiln.project.file import Project
from tensorkiln.resources.encoder import Encoder
from tensorkiln.store.counts import forecast, outcome
from tensorkiln.store.plan import pending_units, read_plan, required_plan
from tensorkiln.store.publish import is_published
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.status import cache_status

# Dagster lists every partition again for each one in a range that is given metadata.
_MAX_RANGE = 1000


def cache_workflow(
    embedder: Embedder, name: str, entry: CacheSettings, project: Project
) -> Workflow:
    steps, pool = CacheSteps(name, entry, embedder), project.settings.compute.pool
    folder, shards, cache = steps.folder, steps.key("shards"), steps.key("cache")
    keys = partial(partition_keys, partitions=steps.partitions)
    publishing = Run(f"{name}_publish", PLANNED)

    def remaining(instance: dg.DagsterInstance) -> list[Run]:
        if (plan := read_plan(folder, verify=True)) is None:  # lost since; this run plans again
            return [publishing]
        # Publishing builds whatever no range covers, and reports those shards itself.
        behind = set(map(str, steps.behind(instance, plan)))
        if len(behind) > _MAX_RANGE:
            return [publishing]
        if stretch := _last_stretch(keys(instance), behind):
            return [Run(f"{name}_build", PLANNED | range_tags(*stretch))]
        version = shown(instance, cache, "version")
        if is_published(folder, plan) and version == folder.record("head")["version"]:
            return []
        return [publishing]

    def chosen(instance: dg.DagsterInstance, first: str, last: str) -> list[Run]:
        units = set(map(int, keys_between(name, keys(instance), first, last)))
        completes = units >= set(pending_units(folder, required_plan(folder)))
        return [
            Run(f"{name}_{'build' if completes else 'shards'}", PLANNED | range_tags(first, last))
        ]

    def counting() -> Counts:
        plan = required_plan(folder)
        before, pending = forecast(steps.pipeline, folder, plan), pending_units(folder, plan)
        return lambda: before | outcome(steps.pipeline, folder, plan, pending)

    unpartitioned = [*(source.key for source in steps.sources), steps.table_key, cache]
    rebuilding = "Accept another model or recipe. The old version stays readable meanwhile."
    return Workflow(
        name=name,
        sources=steps.sources,
        assets=cache_assets(steps, pool),
        jobs=[
            plan_job(name, steps.sources, steps.table_key),
            asset_job(name, "shards", [shards], "Build a range of shards, and publish nothing."),
            asset_job(name, "build", [shards, cache], "Build a range of shards, then publish."),
            asset_job(name, "publish", [cache], "Build whatever is missing, then publish."),
            asset_job(name, "rebuild", unpartitioned, rebuilding, PLANNED | REBUILD),
        ],
        resources={steps.encoder_key: Encoder.of(steps.settings)},
        remaining=remaining,
        chosen=chosen,
        status=lambda: cache_status(name, steps.pipeline, steps.settings),
        verb="encoded",
        counting=counting,
        pool=pool,
    )


def _last_stretch(keys: Sequence[str], needed: Collection[str]) -> tuple[str, str] | None:
    """The last range of `keys` that is all needed."""
    places = [place for place, key in enumerate(keys) if key in needed]
    if not places:
        return None
    first = places[-1]
    while first and keys[first - 1] in needed:
        first -= 1
    return keys[first], keys[places[-1]]
