"""What the commands that drive a project share."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from tensorkiln.cli.shared.output import show
from tensorkiln.core.errors import InputError
from tensorkiln.core.settings import with_key_hint
from tensorkiln.core.status import Status, status_or_blocked
from tensorkiln.core.wording import some, suggestion

if TYPE_CHECKING:
    from tensorkiln.assets.group import Group
    from tensorkiln.project.file import Project

ProjectFlag = Annotated[
    Path, Parameter(help="The project's folder or file.", env_var="TENSORKILN_PROJECT")
]
Names = Annotated[str, Parameter(help="The pipelines. Default: all.")]


def named_groups(project: Project, names: Sequence[str]) -> list[Group[Any]]:
    """With what they need, in the order in which they are built."""
    from tensorkiln.definitions import groups_of

    known = {group.name: group for group in groups_of(project)}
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
    return [known[name] for name in project.lineage.in_order(names or known)]


def show_statuses(
    project: Project, groups: list[Group[Any]], *, as_json: bool, dry_run: bool = False
) -> list[Status]:
    from tensorkiln.project.file import FILE_NAME

    statuses: dict[str, Status] = {}
    for group in groups:
        statuses[group.name] = _waiting(group, statuses) or status_or_blocked(
            partial(group.status, rehearsed=dry_run)
        )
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
        details = with_key_hint(
            "\n".join([*status.reasons, *remedy]), project.lineage.entries[name]
        )
        lines += [f"{name}: {status.state}", *(f"  {line}" for line in details.splitlines())]
    result = {
        "fresh": all(status.state == "fresh" for status in statuses.values()),
        "pipelines": {name: asdict(status) for name, status in statuses.items()},
    }
    show(result, "\n".join(lines), as_json=as_json)
    return list(statuses.values())


def _waiting(group: Group[Any], upstream: dict[str, Status]) -> Status | None:
    if not (awaited := group.project.lineage.waits_for(group.name)):
        return None
    reasons = [f"waits for {one.name}: it needs {one}" for one in awaited]
    # With no remedy, a backfill has nothing to do there, and so will never publish it.
    if any(
        upstream[one.name].state == "blocked" or not upstream[one.name].remedy for one in awaited
    ):
        return Status("blocked", reasons, None)
    remedy = f"tensorkiln backfill {group.name}"
    if group.needs_decision() and any(map(group.project.lineage.is_replaced, awaited)):
        return Status("stale", reasons, f"{remedy} --rebuild", {"needs_rebuild": True})
    return Status("stale" if group.exists() else "missing", reasons, remedy)
