"""What the Dagster instance knows of an artifact. The files are the truth, and it follows them."""

from collections.abc import Sequence
from typing import Any

import dagster as dg


def partition_keys(
    instance: dg.DagsterInstance, partitions: dg.DynamicPartitionsDefinition
) -> Sequence[str]:
    return instance.get_dynamic_partitions(str(partitions.name))


def set_partitions(
    instance: dg.DagsterInstance, partitions: dg.DynamicPartitionsDefinition, keys: Sequence[str]
) -> None:
    """Keys are numbers or slugs, never users' text. Ranges follow the order of adding."""
    name = str(partitions.name)
    known = set(partition_keys(instance, partitions))
    for key in known - set(keys):
        instance.delete_dynamic_partition(name, key)
    if new := [key for key in keys if key not in known]:
        instance.add_dynamic_partitions(name, new)


def unmaterialized(
    instance: dg.DagsterInstance,
    asset: dg.AssetKey,
    partitions: dg.PartitionsDefinition[Any],
    keys: Sequence[str],
) -> set[str]:
    """Those of the keys that Dagster does not show as materialized, whatever the files say."""
    statuses = instance.get_status_by_partition(asset, keys, partitions) or {}
    return {key for key in keys if statuses.get(key) != dg.AssetPartitionStatus.MATERIALIZED}


def shown(
    instance: dg.DagsterInstance, asset: dg.AssetKey, name: str, partition: str | None = None
) -> object:
    """A value in the metadata of the latest materialization."""
    wanted = dg.AssetRecordsFilter(asset, asset_partitions=[partition] if partition else None)
    records = instance.fetch_materializations(wanted, limit=1).records
    latest = records[0].asset_materialization if records else None
    return latest.metadata[name].value if latest and name in latest.metadata else None


def last_run_failed(instance: dg.DagsterInstance, asset: dg.AssetKey) -> bool:
    """Then the asset's checks show as failed, or as never evaluated."""
    records = instance.get_asset_records([asset])
    last = records[0].asset_entry.last_run_id if records else None
    run = instance.get_run_by_id(last) if last else None
    return run is not None and not run.is_success
