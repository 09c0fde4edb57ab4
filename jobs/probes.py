"""A `probes:` entry: its jobs, and the order in which they run."""

from collections.abc import Sequence

import dagster as dg

from tensorkiln.assets.instance import last_run_failed, shown
from tensorkiln.assets.probe_metadata import manifest_version
from tensorkiln.assets.probe_steps import ProbeSteps, key_of
from tensorkiln.assets.probes import probe_assets
from tensorkiln.jobs.workflow import (
    PLANNED,
    Run,
    Workflow,
    asset_job,
    keys_between,
    plan_job,
    range_tags,
)
from tensorkiln.probes.plan import Item, plan
from tensorkiln.probes.publish import is_published
from tensorkiln.probes.report import report_is_fresh
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.status import probe_status
from tensorkiln.project.file import Project


def probes_workflow(name: str, entry: ProbeSettings, project: Project) -> Workflow:
    steps = ProbeSteps(name, entry)
    table, items, manifest, report = map(
        steps.key, ("snapshot_table", "items", "manifest", "report")
    )
    publishing = Run(f"{name}_publish", PLANNED)

    def building(prompt_keys: Sequence[str], chosen: list[Item]) -> list[Run]:
        """A run for each family's items. Fresh ones between them are not built again."""
        runs = []
        for family in entry.every_family():
            own = {str(item.prompt_id): item for item in chosen if item.family == family}
            if keys := [key for key in prompt_keys if key in own]:
                tags = range_tags(str(key_of(own[keys[0]])), str(key_of(own[keys[-1]])))
                work = sum(item.needs_build for item in own.values())
                runs.append(Run(f"{name}_items", PLANNED | tags, work))
        return runs

    def remaining(instance: dg.DagsterInstance) -> list[Run]:
        keys = steps.prompt_keys(instance)
        current = plan(entry, set(map(int, keys)))
        behind = steps.behind(instance, current)
        if not behind and (last_run_failed(instance, items) or shown(instance, items, "bad_items")):
            behind = current.wanted[:1]  # the bad item has left; any run renews the results
        runs = building(keys, behind)
        recorded = all(
            _shows(instance, key, manifest_version(current)) for key in (manifest, report)
        )
        # After a mere touch, only a new materialization makes Dagster show it as synced again.
        recorded &= shown(instance, manifest, "sources_seen") == steps.sources_version()
        done = not runs and recorded and is_published(current) and report_is_fresh(current)
        return [] if done else [*runs, publishing]

    def chosen(instance: dg.DagsterInstance, first: str, last: str) -> list[Run]:
        keys = steps.prompt_keys(instance)
        prompts = set(keys_between(name, sorted(keys, key=int), first, last))
        wanted = plan(entry, set(map(int, keys))).wanted
        others = [item for item in wanted if str(item.prompt_id) not in prompts]
        runs = building(keys, [item for item in wanted if str(item.prompt_id) in prompts])
        return [*runs, publishing] if all(item.is_good for item in others) else runs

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
        verb="built",
    )


def _shows(instance: dg.DagsterInstance, asset: dg.AssetKey, version: str) -> bool:
    return shown(instance, asset, "version") == version and not last_run_failed(instance, asset)
