"""A probe dataset: snapshots -> their table -> the items -> the manifest -> the report."""

from functools import partial

import dagster as dg

from tensorkiln.assets import probe_metadata
from tensorkiln.assets.probe_steps import ProbeSteps, key_of
from tensorkiln.assets.reporting import Events, check_results
from tensorkiln.core.checks import Check, require_passed
from tensorkiln.core.errors import InputError
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.wording import some
from tensorkiln.probes.checks import (
    DATASET_CHECKS,
    ITEM_CHECKS,
    dataset_checks,
    describe_bad,
    item_checks,
)
from tensorkiln.probes.manifest import DATASET_VERSION
from tensorkiln.probes.plan import Plan
from tensorkiln.probes.publish import publish
from tensorkiln.probes.report import report as write_report

_MANIFEST_CHECKS = {"every_item_good": "Every item is built and has passed."} | DATASET_CHECKS


def probe_assets(steps: ProbeSteps) -> list[dg.AssetsDefinition]:
    table_key, items_key, manifest_key = map(steps.key, ("snapshot_table", "items", "manifest"))
    sources = [source.key for source in steps.sources]
    asset = partial(steps.asset, code_version=f"probes-{DATASET_VERSION}")

    @asset(
        table_key,
        "Each family and prompt: fresh, to be built or waiting, and why.",
        deps=sources,
        kinds={"python"},
    )
    def table(context: dg.AssetExecutionContext) -> Events:
        with steps.writing(context) as plan:
            steps.add_partitions(context.instance, plan)
        # Of the settings alone: a new snapshot must not make the other items look stale.
        version = dg.DataVersion(digest_json([source.settings for source in steps.sources]))
        yield dg.MaterializeResult(
            metadata=probe_metadata.snapshot_table(plan), data_version=version
        )

    @asset(
        items_key,
        "Checked float16 features of one family and prompt. A range is one run.",
        deps=[table_key],
        kinds={"pytorch"},
        checks=ITEM_CHECKS,
        partitions_def=steps.partitions,
        backfill_policy=dg.BackfillPolicy.single_run(),
    )
    def items(context: dg.AssetExecutionContext) -> Events:
        keys = set(context.partition_keys)
        with steps.writing(context) as plan:
            chosen = [item for item in plan.wanted if key_of(item) in keys]
            yield from steps.build(plan, chosen)
            version = probe_metadata.content_version(plan)
        # Of all the items: Dagster keeps one result, and a good family must not hide a bad one.
        results = check_results(context, item_checks(plan.wanted))
        gone = sorted(keys - set(map(key_of, chosen)))
        if gone or not all(item.is_good for item in chosen):
            yield from steps.report_items(plan, chosen)
            yield from results
            lost = f"{some(gone)} left the dataset. Run {steps.name}_plan to drop the partitions."
            raise InputError(lost if gone else describe_bad(item_checks(chosen)))
        for item in chosen:
            metadata = probe_metadata.item(plan, item)
            context.add_asset_metadata(metadata, items_key, partition_key=key_of(item))
        bad = sum(item.state in ("refused", "absent") for item in plan.wanted)
        yield dg.MaterializeResult(metadata={"bad_items": bad}, data_version=version)
        yield from results

    @asset(
        manifest_key,
        "The dataset that readers open. It first builds any item still missing.",
        # Dagster marks an asset as behind only for a change in its direct dependencies.
        deps=[*sources, table_key, items_key],
        kinds={"json"},
        checks=_MANIFEST_CHECKS,
    )
    def manifest(context: dg.AssetExecutionContext) -> Events:
        with steps.writing(context) as plan:
            steps.add_partitions(context.instance, plan)
            behind = [i for i in steps.behind(context.instance, plan) if i.state != "refused"]
            yield from steps.build(plan, behind)
            yield from steps.report_items(plan, behind)
            checks = [_every_item_good(steps.name, plan), *dataset_checks(plan.wanted)]
            require_passed("The manifest was not written:", checks)
            publish(plan)
        metadata = probe_metadata.manifest(plan) | {"sources_seen": steps.sources_version()}
        yield dg.MaterializeResult(
            metadata=metadata, data_version=dg.DataVersion(metadata["version"])
        )
        yield from check_results(context, checks)

    @asset(
        steps.key("report"),
        "By family and role: feature norms, and cosines between steps and chunks.",
        deps=[manifest_key],
        kinds={"parquet", "matplotlib"},
    )
    def report(context: dg.AssetExecutionContext) -> Events:
        with steps.writing(context) as plan:
            if not any(item.state == "fresh" for item in plan.items):
                raise InputError("The dataset has no fresh item. Materialize the manifest first.")
            write_report(plan)
            metadata = probe_metadata.report(plan)
        yield dg.MaterializeResult(
            metadata=metadata, data_version=dg.DataVersion(metadata["version"])
        )

    return [table, items, manifest, report]


def _every_item_good(name: str, plan: Plan) -> Check:
    bad = [item for item in plan.wanted if not item.is_good]
    detail = f"{some(item.name for item in bad)}. `tensorkiln status {name}` says why."
    offenders = [f"{item.name}: {item.reason}" for item in bad]
    return Check.of_offenders("every_item_good", offenders, detail)
