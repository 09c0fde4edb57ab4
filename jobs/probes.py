"""A `probes:` entry: its jobs, and the order in which they run."""

from collections.abc import Collection
from functools import partial

import dagster as dg

from tensorkiln.assets.instance import last_run_failed, shown
from tensorkiln.assets.probe_metadata import manifest_version
from tensorkiln.assets.probe_steps import ProbeSteps, partition_key
from tensorkiln.assets.probes import probe_assets
from tensorkiln.jobs.workflow import (
    PLANNED,
    Run,
    Workflow,
    asset_job,
    countdown,
    keys_between,
    plan_job,
    range_tags,
)
from tensorkiln.probes.plan import plan
from tensorkiln.probes.publish import is_published
from tensorkiln.probes.report import report_is_fresh
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.status import probe_status
from tensorkiln.project.file import Project


def probes_workflow(name: str, entry: ProbeSettings, project: Project) -> Workflow:
    steps, families = ProbeSteps(name, entry), list(entry.every_family())
    table, items, manifest, report = map(
        steps.key, ("snapshot_table", "items", "manifest", "report")
    )
    publishing = Run(f"{name}_publish", PLANNED)

    def building(instance: dg.DagsterInstance, family: str, prompts: Collection[str]) -> Run:
        """One run over all of `prompts`. Fresh items between them are not built again."""
        keys = [key for key in steps.prompt_keys(instance) if key in prompts]
        ends = str(partition_key(family, keys[0])), str(partition_key(family, keys[-1]))
        return Run(f"{name}_items", PLANNED | range_tags(*ends))

    def remaining(instance: dg.DagsterInstance) -> list[Run]:
        current = plan(entry, set(map(int, steps.prompt_keys(instance))))
        behind = steps.behind(instance, current)
        if not behind and (last_run_failed(instance, items) or shown(instance, items, "bad_items")):
            behind = current.wanted[:1]  # the bad item has left; any run renews the results
        runs = [
            building(instance, family, prompts)
            for family in families
            if (prompts := {str(item.prompt_id) for item in behind if item.family == family})
        ]
        recorded = all(
            _shows(instance, key, manifest_version(current)) for key in (manifest, report)
        )
        done = not runs and recorded and is_published(current) and report_is_fresh(current)
        return [] if done else [*runs, publishing]

    def chosen(instance: dg.DagsterInstance, first: str, last: str) -> list[Run]:
        keys = sorted(steps.prompt_keys(instance), key=int)
        prompts = set(keys_between(name, keys, first, last))
        others = [item for item in plan(entry).wanted if str(item.prompt_id) not in prompts]
        runs = [building(instance, family, prompts) for family in families]
        return [*runs, publishing] if all(item.is_good for item in others) else runs

    def missing() -> int:
        return sum(item.needs_build for item in plan(entry).wanted)

    return Workflow(
        name=name,
        sources=steps.sources,
        assets=probe_assets(steps),
        jobs=[
            plan_job(name, steps.sources, table),
            asset_job(name, "items", [items], "Build a range of items, and publish nothing."),
            asset_job(name, "publish", [manifest, report], "Build what is missing, then publish."),
        ],
        remaining=remaining,
        chosen=chosen,
        status=lambda: probe_status(name, entry),
        counting=partial(countdown, "built", missing),
    )


def _shows(instance: dg.DagsterInstance, asset: dg.AssetKey, version: str) -> bool:
    return shown(instance, asset, "version") == version and not last_run_failed(instance, asset)
