"""The jobs of an embedding cache, and the order in which they run."""

from collections.abc import Callable, Sequence
from typing import Any

import dagster as dg

from tensorkiln.assets.cache_steps import CacheSteps
from tensorkiln.assets.caches import cache_assets
from tensorkiln.assets.partitions import last_stretch
from tensorkiln.assets.sources import Source, observed
from tensorkiln.assets.tags import PLANNED_TAG, REBUILD_TAG
from tensorkiln.jobs.workflow import Run, Workflow, asset_job, keys_between, range_tags
from tensorkiln.project.file import Project
from tensorkiln.resources.encoder import Encoder
from tensorkiln.store.plan import pending_units
from tensorkiln.store.publish import is_published
from tensorkiln.store.status import cache_status
from tensorkiln.store.update import forecast, outcome, required_plan

# Dagster lists every partition again for each one in a range that is given metadata.
_MAX_RANGE = 1000


def cache_workflow(steps: CacheSteps, sources: Sequence[Source], project: Project) -> Workflow:
    name, folder, planned = steps.name, steps.folder, {PLANNED_TAG: "true"}
    table, shards, cache = map(steps.key, (steps.table_name, "shards", "cache"))
    planning = [*(source.key for source in sources), table]

    def keys(instance: dg.DagsterInstance) -> Sequence[str]:
        return instance.get_dynamic_partitions(str(steps.partitions.name))

    def remaining(instance: dg.DagsterInstance) -> list[Run]:
        plan = required_plan(folder)
        # Publishing builds whatever no range covers, and reports those shards itself.
        behind = set(map(str, steps.behind(instance, plan)))
        if len(behind) > _MAX_RANGE:
            return [Run(f"{name}_publish", planned)]
        if stretch := last_stretch(keys(instance), behind):
            return [Run(f"{name}_build", planned | range_tags(*stretch))]
        event = instance.get_latest_materialization_event(cache)
        shown = event.asset_materialization if event else None
        version = shown.metadata["version"].value if shown else None
        if is_published(folder, plan) and version == folder.record("head")["version"]:
            return []
        return [Run(f"{name}_publish", planned)]

    def chosen(instance: dg.DagsterInstance, first: str, last: str) -> list[Run]:
        units = set(map(int, keys_between(name, keys(instance), first, last)))
        completes = units >= set(pending_units(folder, required_plan(folder)))
        return [
            Run(f"{name}_{'build' if completes else 'shards'}", planned | range_tags(first, last))
        ]

    def counts() -> Callable[[], dict[str, Any]]:
        plan = required_plan(folder)
        before, pending = forecast(steps.pipeline, folder, plan), pending_units(folder, plan)
        return lambda: before | outcome(steps.pipeline, folder, plan, pending)

    rebuilding = "Accept another model or recipe. The old version stays readable meanwhile."
    return Workflow(
        name=name,
        sources=sources,
        assets=[
            observed(name, sources),
            *cache_assets(steps, sources, project.settings.compute.pool),
        ],
        jobs=[
            asset_job(name, "plan", planning, "Read the sources, and list the missing shards."),
            asset_job(name, "shards", [shards], "Build a range of shards, and publish nothing."),
            asset_job(name, "build", [shards, cache], "Build a range of shards, then publish."),
            asset_job(name, "publish", [cache], "Build whatever is missing, then publish."),
            asset_job(
                name, "rebuild", [*planning, cache], rebuilding, **planned, **{REBUILD_TAG: "true"}
            ),
        ],
        resources={steps.encoder_key: Encoder.of(steps.settings)},
        plan=Run(f"{name}_plan"),
        remaining=remaining,
        chosen=chosen,
        status=lambda: cache_status(name, steps.pipeline, steps.settings),
        counts=counts,
    )
