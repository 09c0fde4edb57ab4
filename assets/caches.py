"""An embedding cache: sources -> the planned table -> its shards -> the published cache."""

from collections.abc import Sequence

import dagster as dg

from tensorkiln.assets import cache_metadata
from tensorkiln.assets.cache_steps import CacheSteps
from tensorkiln.assets.reporting import Events, check_results, reported
from tensorkiln.assets.sources import Source
from tensorkiln.assets.tags import REBUILD_TAG
from tensorkiln.core.checks import Check
from tensorkiln.resources import lease, torchrun
from tensorkiln.store.folder import FORMAT

_CODE_VERSION = f"store-{FORMAT}"
_CHECKS = {
    "same_model_and_recipe": "The model and recipe are those that the cache was made with.",
    "no_rows_skipped": "No bad input was left out.",
    "agrees_with_plain_pass": "Sampled rows match the plain forward pass of the whole model.",
    "every_id_present": "Every planned id is in a sound shard.",
}


def cache_assets(
    steps: CacheSteps, sources: Sequence[Source], pool: str
) -> list[dg.AssetsDefinition]:
    table_key, shards_key, cache_key = map(steps.key, (steps.table_name, "shards", "cache"))
    folder, encoding = steps.folder, {lease.KEY, torchrun.KEY, steps.encoder_key}

    def checks(asset: dg.AssetKey, *names: str) -> list[dg.AssetCheckSpec]:
        return [dg.AssetCheckSpec(name, asset=asset, description=_CHECKS[name]) for name in names]

    @dg.asset(
        key=table_key,
        description="Every input, validated, measured and given its shard. Loads no weights.",
        deps=[source.key for source in sources],
        group_name=steps.name,
        kinds={"arrow"},
        code_version=_CODE_VERSION,
        check_specs=checks(table_key, "same_model_and_recipe"),
        required_resource_keys={lease.KEY},
    )
    @reported
    def table(context: dg.AssetExecutionContext) -> Events:
        plan = steps.plan(context.instance, rebuild=REBUILD_TAG in context.run.tags)
        yield dg.MaterializeResult(
            metadata=cache_metadata.table(steps.pipeline, folder, plan) | steps.preview(plan),
            data_version=cache_metadata.data_version(plan),
        )
        yield from check_results(context, [Check("same_model_and_recipe", True)])

    @dg.asset(
        key=shards_key,
        description="Checked safetensors files. A range of them is one run and one model load.",
        deps=[table_key],
        group_name=steps.name,
        kinds={"pytorch", "safetensors"},
        code_version=_CODE_VERSION,
        check_specs=checks(shards_key, "agrees_with_plain_pass"),
        partitions_def=steps.partitions,
        backfill_policy=dg.BackfillPolicy.single_run(),
        pool=pool,
        required_resource_keys=encoding,
    )
    @reported
    def shards(context: dg.AssetExecutionContext) -> Events:
        units = set(map(int, context.partition_keys))
        plan = steps.plan_for(context)
        yield from steps.build(context, units)
        for unit, metadata in cache_metadata.shards(folder, plan, units).items():
            context.add_asset_metadata(metadata, shards_key, partition_key=str(unit))
        yield dg.MaterializeResult(data_version=cache_metadata.data_version(plan))
        yield from check_results(context, [cache_metadata.agreement(folder, plan, units)])

    @dg.asset(
        key=cache_key,
        description="The version that trainers read. It first builds any shard still missing.",
        # Dagster marks an asset as behind only for a change in its direct dependencies.
        deps=[*(source.key for source in sources), table_key, shards_key],
        group_name=steps.name,
        kinds={"safetensors"},
        code_version=_CODE_VERSION,
        check_specs=checks(
            cache_key, "every_id_present", "agrees_with_plain_pass", "no_rows_skipped"
        ),
        pool=pool,
        required_resource_keys=encoding,
    )
    @reported
    def cache(context: dg.AssetExecutionContext) -> Events:
        plan = steps.plan_for(context)
        if behind := steps.behind(context.instance, plan):
            yield from steps.build(context, behind)
            yield from steps.report_shards(plan, behind)
        catalogue = steps.publish(plan)
        yield dg.MaterializeResult(
            metadata=cache_metadata.cache(steps.pipeline, folder, plan, catalogue),
            data_version=dg.DataVersion(catalogue.version),
        )
        yield from check_results(context, cache_metadata.cache_checks(folder, plan, catalogue))

    return [table, shards, cache]
