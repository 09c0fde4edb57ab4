"""An embedding cache: sources -> the planned table -> its shards -> the published cache."""

from functools import partial

import dagster as dg

from tensorkiln.assets import cache_metadata
from tensorkiln.assets.cache_steps import CacheSteps
from tensorkiln.assets.reporting import Events, check_results
from tensorkiln.assets.tags import REBUILD_TAG
from tensorkiln.core.checks import Check
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.resources import torchrun
from tensorkiln.store.folder import FORMAT

_CHECKS = {
    "same_model_and_recipe": "The model and recipe are those that the cache was made with.",
    "no_rows_skipped": "No bad input was left out.",
    "agrees_with_plain_pass": "Sampled rows match the plain forward pass of the whole model.",
    "every_id_present": "Every planned id is in a sound shard.",
}


def _checks(*names: str) -> dict[str, str]:
    return {name: _CHECKS[name] for name in names}


def cache_assets(steps: CacheSteps, pool: str) -> list[dg.AssetsDefinition]:
    table_key, shards_key, cache_key = steps.table_key, steps.key("shards"), steps.key("cache")
    folder, sources = steps.folder, [source.key for source in steps.sources]
    asset = partial(steps.asset, code_version=f"store-{FORMAT}")
    encoding = partial(asset, pool=pool, resources=[torchrun.KEY, steps.encoder_key])

    @asset(
        table_key,
        "Every input, validated, measured and given its shard. Loads no weights.",
        deps=sources,
        kinds={"arrow"},
        checks=_checks("same_model_and_recipe"),
    )
    def table(context: dg.AssetExecutionContext) -> Events:
        plan = steps.plan(context.instance, rebuild=REBUILD_TAG in context.run.tags)
        yield dg.MaterializeResult(
            metadata=cache_metadata.table(steps.embedder, folder, plan),
            # Of the recipe alone: a new row must not make the other shards look stale.
            data_version=dg.DataVersion(digest_json(plan.identity)),
        )
        yield from check_results(context, [Check("same_model_and_recipe", True)])

    @encoding(
        shards_key,
        "Checked safetensors files. A range of them is one run and one model load.",
        deps=[table_key],
        kinds={"pytorch", "safetensors"},
        checks=_checks("agrees_with_plain_pass"),
        partitions_def=steps.partitions,
        backfill_policy=dg.BackfillPolicy.single_run(),
    )
    def shards(context: dg.AssetExecutionContext) -> Events:
        units = set(map(int, context.partition_keys))
        plan = steps.plan_for(context)
        yield from steps.build(context, units)
        stored = cache_metadata.stored_shards(folder, plan, units)
        for unit, metadata in cache_metadata.shards(folder, plan, stored).items():
            context.add_asset_metadata(metadata, shards_key, partition_key=str(unit))
        yield dg.MaterializeResult(data_version=cache_metadata.data_version(plan))
        yield from check_results(context, [cache_metadata.agreement(stored)])

    @encoding(
        cache_key,
        "The version that trainers read. It first builds any shard still missing.",
        # Dagster marks an asset as behind only for a change in its direct dependencies.
        deps=[*sources, table_key, shards_key],
        kinds={"safetensors"},
        checks=_checks("every_id_present", "agrees_with_plain_pass", "no_rows_skipped"),
    )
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
