"""What the commands that drive a project share."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from tensorkiln.cli.output import show
from tensorkiln.core.errors import InputError
from tensorkiln.core.settings import with_key_hint
from tensorkiln.core.status import Status, status_or_blocked
from tensorkiln.core.wording import some, suggestion

if TYPE_CHECKING:
    from tensorkiln.jobs.workflow import Workflow
    from tensorkiln.project.file import Project

ProjectFlag = Annotated[
    Path, Parameter(help="The project's folder or file.", env_var="TENSORKILN_PROJECT")
]
Names = Annotated[str, Parameter(help="The pipelines. Default: all.")]


def named_workflows(project: Project, names: Sequence[str]) -> list[Workflow]:
    from tensorkiln.definitions import workflows_of

    known = {workflow.name: workflow for workflow in workflows_of(project)}
    if not known:
        raise InputError(
            f"{project.path} has no pipelines. Add an entry, such as under embeddings."
        )
    for name in names:
        if name not in known:
            nearest = suggestion(name, known)
            raise InputError(
                f"{project.path} has no pipeline {name!r}, only {some(known, 20)}.{nearest}"
            )
    return [known[name] for name in dict.fromkeys(names or known)]


def show_statuses(project: Project, workflows: list[Workflow], *, as_json: bool) -> list[Status]:
    from tensorkiln.project.file import FILE_NAME

    entries = {name: entry for _, name, entry in project.entries}
    statuses = {one.name: status_or_blocked(one.status) for one in workflows}
    folder = os.path.relpath(
        project.path.parent if project.path.name == FILE_NAME else project.path
    )
    where = "" if folder == "." else f" --project {shlex.quote(folder)}"
    lines = []
    for name, status in statuses.items():
        command = f"tensorkiln backfill {name}"
        remedy = (
            [f"remedy: {status.remedy.replace(command, command + where)}"] if status.remedy else []
        )
        details = with_key_hint("\n".join([*status.reasons, *remedy]), entries[name])
        lines += [f"{name}: {status.state}", *(f"  {line}" for line in details.splitlines())]
    result = {
        "fresh": all(status.state == "fresh" for status in statuses.values()),
        "pipelines": {name: asdict(status) for name, status in statuses.items()},
    }
    show(result, "\n".join(lines), as_json=as_json)
    return list(statuses.values())
