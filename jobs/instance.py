"""A project's Dagster instance, ready for its first run."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import dagster as dg

from tensorkiln.assets.group import Group
from tensorkiln.core.errors import KilnError
from tensorkiln.core.files.locks import holding
from tensorkiln.project.file import Project
from tensorkiln.project.home import dagster_home


def open_instance(project: Project) -> dg.DagsterInstance:
    """Dagster takes an instance's folder only from the environment."""
    unset = not os.environ.get("DAGSTER_HOME")
    os.environ["DAGSTER_HOME"] = str(dagster_home(project))
    try:
        # It makes its SQLite files on first use, and two processes would both make the tables.
        with holding(project.state / "instance.lock"):
            instance = dg.DagsterInstance.get()
            instance.get_run_records(limit=1)
            instance.get_asset_keys(limit=1)
        return instance
    finally:
        if unset:
            del os.environ["DAGSTER_HOME"]


def add_first_partitions(project: Project, groups: Sequence[Group[Any]]) -> None:
    """With none, the UI cannot launch Materialize all. The first plan corrects them."""
    with open_instance(project) as instance:
        for group in groups:
            if not instance.get_dynamic_partitions(group.partitions_name):
                with suppress(KilnError, OSError):  # a run will say what is wrong
                    instance.add_dynamic_partitions(group.partitions_name, group.likely_keys())
