"""A `checkpoints:` entry: its jobs, and the order in which they run."""

import dagster as dg

from tensorkiln.assets.checkpoints import checkpoint_assets, release_version, run_source
from tensorkiln.assets.partitions import unmaterialized
from tensorkiln.assets.sources import observed
from tensorkiln.assets.tags import PLANNED_TAG
from tensorkiln.checkpoints.series import Release, series_status, survey
from tensorkiln.checkpoints.settings import SeriesSettings
from tensorkiln.jobs.workflow import Run, Workflow, asset_job, keys_between
from tensorkiln.project.file import Project

_PARTITION_TAG = "dagster/partition"


def checkpoints_workflow(name: str, entry: SeriesSettings, project: Project) -> Workflow:
    source = run_source(name, entry)
    partitions = dg.DynamicPartitionsDefinition(name=f"{name}_epochs")
    epochs, converted = assets = checkpoint_assets(name, entry, source, partitions)

    def planned(instance: dg.DagsterInstance) -> list[Release]:
        keys = set(instance.get_dynamic_partitions(str(partitions.name)))
        return [release for release in survey(entry).releases if release.key in keys]

    def is_shown(instance: dg.DagsterInstance, release: Release) -> bool:
        wanted = dg.AssetRecordsFilter(converted.key, asset_partitions=[release.key])
        events = instance.fetch_materializations(wanted, limit=1).records
        shown = events[0].asset_materialization if events else None
        version = shown.metadata.get("version") if shown else None
        return bool(version and release.record and version.value == release_version(release.record))

    def remaining(instance: dg.DagsterInstance) -> list[Run]:
        unknown = unmaterialized(instance, converted.key, partitions)
        behind = [
            release
            for release in planned(instance)
            if release.state != "fresh" or release.key in unknown or not is_shown(instance, release)
        ]
        # Those that will fail come last, so that their checks are the ones on show.
        behind.sort(key=lambda release: release.state == "blocked")
        return [
            Run(f"{name}_convert", {_PARTITION_TAG: release.key, PLANNED_TAG: "true"})
            for release in behind
        ]

    def chosen(instance: dg.DagsterInstance, first: str, last: str) -> list[Run]:
        keys = keys_between(name, [release.key for release in planned(instance)], first, last)
        return [Run(f"{name}_convert", {_PARTITION_TAG: key}) for key in keys]

    return Workflow(
        name=name,
        sources=[source],
        assets=[observed(name, [source]), *assets],
        jobs=[
            asset_job(name, "plan", [source.key, epochs.key], "Add the whole epochs' partitions."),
            asset_job(name, "convert", [converted.key], "Convert, check and publish one epoch."),
        ],
        plan=Run(f"{name}_plan"),
        remaining=remaining,
        chosen=chosen,
        status=lambda: series_status(name, entry),
    )
