"""What a project's entry becomes, and the sequence of runs that sensors and backfills share.

A run's partitions are fixed when it is launched. So one run plans, and later ones build.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from tensorkiln.assets.sources import Source
from tensorkiln.assets.tags import PIPELINE_TAG, PLANNED_TAG, REBUILD_TAG
from tensorkiln.core.errors import InputError
from tensorkiln.core.status import Status
from tensorkiln.core.wording import some

PLANNED = {PLANNED_TAG: "true"}
REBUILD = {REBUILD_TAG: "true"}
_PARTITION_TAGS = _PARTITION, _FIRST, _LAST = (
    "dagster/partition",
    "dagster/asset_partition_range_start",
    "dagster/asset_partition_range_end",
)

Counts = Callable[[], dict[str, Any]]
"""Says what the runs did."""


@dataclass(frozen=True)
class Run:
    """Plain JSON: a sensor keeps the runs to come in its cursor."""

    job: str
    tags: dict[str, str] = field(default_factory=dict)
    work: int = 0
    """The units that it has to build, where the workflow has no `counting`."""

    def __str__(self) -> str:
        ends = dict.fromkeys(self.tags[tag] for tag in _PARTITION_TAGS if tag in self.tags)
        return f"{self.job} {'...'.join(ends)}".strip()


@dataclass(frozen=True)
class Workflow:
    name: str
    sources: Sequence[Source]
    assets: Sequence[dg.AssetsDefinition]
    jobs: Sequence[Any]
    """Among them is `NAME_plan`, which observes the sources, plans, and adds the partitions."""
    remaining: Callable[[dg.DagsterInstance], list[Run]]
    """After planning: what is left to build, or to show in Dagster. Sensors call it too."""
    chosen: Callable[[dg.DagsterInstance, str, str], list[Run]]
    """After planning: the runs for `--partitions FIRST...LAST`."""
    status: Callable[[], Status]
    verb: str
    """What it does to a unit of work: the key of their count."""
    counting: Callable[[], Counts] = lambda: dict
    """Called after planning. What it returns is called after the other runs."""
    pool: str | None = None
    """The concurrency pool of the runs after planning."""
    resources: Mapping[str, Any] = field(default_factory=dict)

    def plan(self, tags: dict[str, str]) -> Run:
        return Run(f"{self.name}_plan", tags)


def asset_job(
    name: str,
    purpose: str,
    keys: Sequence[dg.AssetKey],
    description: str,
    tags: Mapping[str, str] | None = None,
) -> Any:
    return dg.define_asset_job(
        f"{name}_{purpose}",
        selection=dg.AssetSelection.assets(*keys),
        description=description,
        tags={PIPELINE_TAG: name, **(tags or {})},
        # A step in a process of its own would cost seconds, and the heavy work has its own anyway.
        executor_def=dg.in_process_executor,
    )


def plan_job(name: str, sources: Sequence[Source], table: dg.AssetKey) -> Any:
    keys = [*(source.key for source in sources), table]
    return asset_job(
        name, "plan", keys, "Read the sources, and add partitions for what is missing."
    )


def partition_tags(key: str) -> dict[str, str]:
    return {_PARTITION: key}


def range_tags(first: str, last: str) -> dict[str, str]:
    return {_FIRST: first, _LAST: last}


def keys_between(name: str, keys: Sequence[str], first: str, last: str) -> list[str]:
    """Dagster itself would let a reversed range succeed, doing nothing."""
    for key in (first, last):
        if key not in keys:
            raise InputError(f"{name} has no partition {key!r}. It has {some(keys, 20) or 'none'}.")
    if keys.index(first) > keys.index(last):
        raise InputError(f"The range {first}...{last} is reversed. Use {last}...{first}.")
    return list(keys[keys.index(first) : keys.index(last) + 1])
