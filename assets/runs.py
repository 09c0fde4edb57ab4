"""A run to be launched, and the tags by which a run says how it was started."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.core.errors import InputError
from tensorkiln.core.wording import some

PIPELINE_TAG = "tensorkiln/pipeline"
REBUILD_TAG = "tensorkiln/rebuild"
SENSOR_TAG = "tensorkiln/sensor"
"""On a sensor's run: the group's `conditions` at the time."""
SEEN_TAG = "tensorkiln/sources_seen"
"""On a sensor's planning run: the version of the sources that it was asked for."""
PLAN_TAG = "tensorkiln/plan"
"""The planning run that called for this one."""


class Run(NamedTuple):
    job: str
    first: str | None = None
    last: str | None = None
    """With it, a range of partitions."""

    @property
    def tags(self) -> dict[str, str]:
        # `RunRequest` and `execute_in_process` both take a range only as these tags.
        if self.first and self.last:
            prefix = "dagster/asset_partition_range"
            return {f"{prefix}_start": self.first, f"{prefix}_end": self.last}
        return {"dagster/partition": self.first} if self.first else {}

    def __str__(self) -> str:
        return f"{self.job} {'...'.join(filter(None, self[1:]))}".strip()


def keys_between(name: str, keys: Sequence[str], first: str, last: str) -> list[str]:
    """Dagster itself would let a reversed range succeed, doing nothing."""
    for key in (first, last):
        if key not in keys:
            raise InputError(f"{name} has no partition {key!r}. It has {some(keys, 20) or 'none'}.")
    if keys.index(first) > keys.index(last):
        raise InputError(f"The range {first}...{last} is reversed. Use {last}...{first}.")
    return list(keys[keys.index(first) : keys.index(last) + 1])
