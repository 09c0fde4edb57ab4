"""From a project file to Dagster definitions."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import dagster as dg

from tensorkiln.assets.sources import observed
from tensorkiln.embedders import EMBEDDERS
from tensorkiln.jobs.caches import cache_workflow
from tensorkiln.jobs.checkpoints import checkpoints_workflow
from tensorkiln.jobs.probes import probes_workflow
from tensorkiln.jobs.workflow import Workflow
from tensorkiln.project.file import Project, load_project
from tensorkiln.resources import lease, slurm, torchrun
from tensorkiln.sensors.sources import sources_sensor

_WORKFLOWS: dict[str, Callable[[str, Any, Project], Workflow]] = {
    **{embedder.section: partial(cache_workflow, embedder) for embedder in EMBEDDERS},
    "probes": probes_workflow,
    "checkpoints": checkpoints_workflow,
}


def project_definitions(project_file: str | os.PathLike[str]) -> dg.Definitions:
    """The assets, checks, jobs, sensors and resources of a project file, or of its folder.

    Add them to a deployment with `dagster.Definitions.merge`.
    """
    project = load_project(project_file)
    # Dagster's range of versions is pinned, and users can do nothing about these.
    with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
        return definitions_of(project, workflows_of(project))


def workflows_of(project: Project) -> list[Workflow]:
    return [_WORKFLOWS[section](name, entry, project) for section, name, entry in project.entries]


def definitions_of(project: Project, workflows: list[Workflow]) -> dg.Definitions:
    compute, quiet_seconds = project.settings.compute, project.settings.sensors.quiet_seconds
    launcher = slurm.Slurm if compute.launcher == "slurm" else torchrun.Torchrun
    shared = {
        lease.KEY: lease.RunLease(folder=str(lease.folder_of(project))),
        torchrun.KEY: launcher.of(compute),
    }
    return dg.Definitions.merge(
        dg.Definitions(resources=shared),
        *(
            dg.Definitions(
                assets=[observed(workflow.name, workflow.sources, quiet_seconds), *workflow.assets],
                jobs=workflow.jobs,
                resources=workflow.resources,
                sensors=[sources_sensor(workflow, project)],
            )
            for workflow in workflows
        ),
    )
