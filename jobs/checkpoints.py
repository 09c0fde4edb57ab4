"""A `checkpoints:` entry: its jobs, and the order in which they run."""

from collections.abc import Collection

import dagster as dg

from tensorkiln.assets.checkpoints import POOL, SeriesSteps, checkpoint_assets, release_version
from tensorkiln.assets.instance import partition_keys, shown, unmaterialized
from tensorkiln.checkpoints.series import Release, plan_series, series_status
from tensorkiln.checkpoints.settings import SeriesSettings
from tensorkiln.jobs.workflow import (
    PLANNED,
    Run,
    Workflow,
    asset_job,
    keys_between,
    partition_tags,
    plan_job,
)
from tensorkiln.project.file import Project


def checkpoints_workflow(name: str, entry: SeriesSettings, project: Project) -> Workflow:
    steps = SeriesSteps(name, entry)
    partitions, converted = steps.partitions, steps.key("converted")

    def planned(keys: Collection[str]) -> list[Release]:
        return [release for release in plan_series(entry).releases if release.key in keys]

    def is_shown(instance: dg.DagsterInstance, release: Release) -> bool:
        version = release.record and release_version(release.record)
        return shown(instance, converted, "version", release.key) == version

    def converting(release: Release, tags: dict[str, str]) -> Run:
        work = int(release.state != "fresh")
        return Run(f"{name}_convert", tags | partition_tags(release.key), work)

    def remaining(instance: dg.DagsterInstance) -> list[Run]:
        keys = partition_keys(instance, partitions)
        unknown = unmaterialized(instance, converted, partitions, keys)
        behind = [
            release
            for release in planned(keys)
            if release.state != "fresh" or release.key in unknown or not is_shown(instance, release)
        ]
        # Those that will fail come last, so that their checks are the ones on show.
        behind.sort(key=lambda release: release.state == "blocked")
        return [converting(release, PLANNED) for release in behind]

    def chosen(instance: dg.DagsterInstance, first: str, last: str) -> list[Run]:
        known = planned(partition_keys(instance, partitions))
        releases = {release.key: release for release in known}
        keys = keys_between(name, list(releases), first, last)
        return [converting(releases[key], {}) for key in keys]

    return Workflow(
        name=name,
        sources=steps.sources,
        assets=checkpoint_assets(steps),
        jobs=[
            plan_job(name, steps.sources, steps.key("epochs")),
            asset_job(name, "convert", [converted], "Convert, check and publish one epoch."),
        ],
        remaining=remaining,
        chosen=chosen,
        status=lambda: series_status(name, entry),
        verb="converted",
        pool=POOL,
    )
