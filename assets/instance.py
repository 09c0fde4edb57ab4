"""What the Dagster instance knows of an artifact. The files are the truth, and it follows them."""

from collections.abc import Sequence
from typing import Any

import dagster as dg

VERSION_TAG = "dagster/data_version"
"""Private, but an event that a step or sensor makes itself has no other place for its version."""


def set_partitions(instance: dg.DagsterInstance, name: str, keys: Sequence[str]) -> None:
    """Keys are numbers or slugs, never users' text. Ranges follow the order of adding."""
    known = set(instance.get_dynamic_partitions(name))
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


def latest(
    instance: dg.DagsterInstance,
    asset: dg.AssetKey,
    partition: str | None = None,
    before: float | None = None,
) -> dg.AssetMaterialization | None:
    partitions = [partition] if partition else None
    wanted = dg.AssetRecordsFilter(asset, asset_partitions=partitions, before_timestamp=before)
    records = instance.fetch_materializations(wanted, limit=1).records
    return records[0].asset_materialization if records else None


def shown(
    instance: dg.DagsterInstance,
    asset: dg.AssetKey,
    name: str,
    partition: str | None = None,
    before: float | None = None,
) -> Any:
    """A value in the metadata of the latest materialization."""
    found = latest(instance, asset, partition, before)
    return found.metadata[name].value if found and name in found.metadata else None


def observed_versions(
    instance: dg.DagsterInstance, assets: Sequence[dg.AssetKey], before: float | None = None
) -> list[str | None]:
    filters = (dg.AssetRecordsFilter(asset, before_timestamp=before) for asset in assets)
    found = (instance.fetch_observations(one, limit=1).records for one in filters)
    latest = (records[0].asset_observation if records else None for records in found)
    return [one.tags.get(VERSION_TAG) if one else None for one in latest]


def last_run_failed(instance: dg.DagsterInstance, asset: dg.AssetKey) -> bool:
    """Then the asset and its checks show as failed."""
    # The record's fields are private, and no public call gives the run that last planned an asset.
    records = instance.get_asset_records([asset])
    last = records[0].asset_entry.last_run_id if records else None
    run = instance.get_run_by_id(last) if last else None
    return run is not None and not run.is_success


def provenance(instance: dg.DagsterInstance, code: str, source: dg.AssetKey) -> dict[str, str]:
    """The tags that Dagster gives a step's own result. Without them it goes by the clock, and so
    would show every partition as unsynced after the next plan. It has no public way to set them."""
    tags, name = {"dagster/code_version": code}, source.to_user_string()
    for record in instance.fetch_materializations(source, limit=1).records:
        made = record.asset_materialization
        if version := made and made.tags and made.tags.get(VERSION_TAG):
            tags[f"dagster/input_data_version/{name}"] = version
            tags[f"dagster/input_event_pointer/{name}"] = str(record.storage_id)
    return tags


def partition_event(
    instance: dg.DagsterInstance,
    asset: dg.AssetKey,
    key: str,
    metadata: dict[str, Any],
    tags: dict[str, str],
) -> dg.AssetMaterialization:
    """A finished partition, told before its step ends, or by the step that publishes it."""
    # Dagster notes a step's inputs when it starts, and would take a new version for a later change.
    earlier = latest(instance, asset, key)
    if version := earlier and earlier.tags and earlier.tags.get(VERSION_TAG):
        tags = tags | {VERSION_TAG: version}
    return dg.AssetMaterialization(asset, partition=key, metadata=metadata, tags=tags)
