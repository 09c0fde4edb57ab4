"""Keeping Dagster's dynamic partitions in step with a plan."""

from collections.abc import Collection, Sequence

import dagster as dg


def set_partitions(
    instance: dg.DagsterInstance, partitions: dg.DynamicPartitionsDefinition, keys: Sequence[str]
) -> None:
    """Keys are numbers or slugs, never users' text. Ranges follow the order of adding."""
    name = str(partitions.name)
    known = set(instance.get_dynamic_partitions(name))
    for key in known - set(keys):
        instance.delete_dynamic_partition(name, key)
    if new := [key for key in keys if key not in known]:
        instance.add_dynamic_partitions(name, new)


def unmaterialized(
    instance: dg.DagsterInstance, asset: dg.AssetKey, partitions: dg.DynamicPartitionsDefinition
) -> set[str]:
    """The partitions that Dagster does not show as materialized, whatever the files say."""
    keys = instance.get_dynamic_partitions(str(partitions.name))
    statuses = instance.get_status_by_partition(asset, keys, partitions) or {}
    return {key for key in keys if getattr(statuses.get(key), "value", None) != "MATERIALIZED"}


def last_stretch(keys: Sequence[str], needed: Collection[str]) -> tuple[str, str] | None:
    """The last range of `keys` that is all needed."""
    places = [place for place, key in enumerate(keys) if key in needed]
    if not places:
        return None
    first = places[-1]
    while first and keys[first - 1] in needed:
        first -= 1
    return keys[first], keys[places[-1]]
