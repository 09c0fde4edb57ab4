"""From a project file to Dagster definitions."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import dagster as dg

from tensorkiln.assets.caches import CacheGroup
from tensorkiln.assets.checkpoints import SeriesGroup
from tensorkiln.assets.group import Group
from tensorkiln.assets.probes import ProbeGroup
from tensorkiln.assets.sources import observed
from tensorkiln.assets.training_sets import SetGroup
from tensorkiln.jobs.assets import asset_jobs
from tensorkiln.pipelines import PIPELINES
from tensorkiln.project.file import Project, load_project
from tensorkiln.resources import lease, slurm, torchrun
from tensorkiln.sensors.sources import sources_sensor

_GROUPS: dict[str, Callable[[str, Any, Project], Group[Any]]] = {
    **{pipeline.section: partial(CacheGroup, pipeline) for pipeline in PIPELINES},
    "training_sets": SetGroup,
    "probes": ProbeGroup,
    "checkpoints": SeriesGroup,
}


def project_definitions(project_file: str | os.PathLike[str]) -> dg.Definitions:
    """The assets, checks, jobs, sensors and resources of a project file, or of its folder.

    Add them to a deployment with `dagster.Definitions.merge`.
    """
    project = load_project(project_file)
    # Dagster's range of versions is pinned, and users can do nothing about these.
    with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
        return definitions_of(project, groups_of(project))


def groups_of(project: Project) -> list[Group[Any]]:
    return [_GROUPS[section](name, entry, project) for section, name, entry in project.entries]


def definitions_of(project: Project, groups: list[Group[Any]]) -> dg.Definitions:
    compute = project.settings.compute
    launcher = slurm.Slurm if compute.launcher == "slurm" else torchrun.Torchrun
    shared = {
        lease.KEY: lease.RunLease(folder=str(lease.folder_of(project))),
        torchrun.KEY: launcher.of(compute),
    }
    return dg.Definitions.merge(dg.Definitions(resources=shared), *map(_definitions, groups))


def _definitions(group: Group[Any]) -> dg.Definitions:
    assets, jobs = [observed(group.name, group.sources), *group.assets()], asset_jobs(group)
    sensors = [sources_sensor(group, jobs)]
    return dg.Definitions(assets, jobs=jobs, sensors=sensors, resources=group.resources)
