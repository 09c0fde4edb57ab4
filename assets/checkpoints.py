"""A series of releases: training run -> its checkpoints -> one checked folder for each."""

from collections import Counter
from functools import cached_property, partial

import dagster as dg

from tensorkiln.assets.group import Group
from tensorkiln.assets.instance import set_partitions
from tensorkiln.assets.reporting import Events, Metadata, check_results, table
from tensorkiln.assets.sources import Source
from tensorkiln.assets.tags import PLANNED_TAG
from tensorkiln.checkpoints.convert import Conversion, convert
from tensorkiln.checkpoints.release import FORMAT_VERSION, Record
from tensorkiln.checkpoints.series import Release, plan_series, source_files
from tensorkiln.checkpoints.settings import SeriesSettings
from tensorkiln.core.checks import Check, CheckError
from tensorkiln.core.errors import InputError
from tensorkiln.core.fingerprint import digest_json, stamps_of
from tensorkiln.core.wording import readable_bytes

# The gate holds a whole model in memory, so epochs take turns.
POOL = "tensorkiln_convert"
_GATE = {
    "tensors": "Every tensor is accounted for, finite, and equal to its source after the cast.",
    "loads": "transformers loads it with nothing missing, unexpected or re-initialised.",
    "logits": "Its logits match an independent forward pass over the training-format weights.",
    "kv_cache": "Decoding with a KV cache equals the full forward pass.",
}


class SeriesSteps(Group[SeriesSettings]):
    @cached_property
    def partitions(self) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=f"{self.name}_epochs")

    @cached_property
    def sources(self) -> list[Source]:
        run = Source(
            self.key("training_run"),
            "The trainer's saved checkpoints, settings and tokenizer.",
            {"pytorch"},
            lambda: stamps_of(source_files(self.settings)),
            self.settings.model_dump(mode="json"),
        )
        return [run]


def checkpoint_assets(steps: SeriesSteps) -> list[dg.AssetsDefinition]:
    name, entry, partitions = steps.name, steps.settings, steps.partitions
    table_key, converted_key = steps.key("epochs"), steps.key("converted")
    asset = partial(steps.asset, code_version=f"conversion-{FORMAT_VERSION}")

    @asset(
        table_key,
        "Each checkpoint: released, to be converted or waiting, and why.",
        deps=[source.key for source in steps.sources],
        kinds={"python"},
        checks={"none_waiting": "Every wanted checkpoint is whole."},
    )
    def epochs(context: dg.AssetExecutionContext) -> Events:
        series = plan_series(entry)
        set_partitions(context.instance, partitions, [one.key for one in series.releases])
        rows = [
            {"partition": one.key, "state": one.state, "reason": one.reason}
            for one in reversed(series.releases)
        ]
        counts = Counter[str](one.state for one in series.releases)
        yield dg.MaterializeResult(
            metadata={"dagster/row_count": len(rows), **counts, "newest_first": table(rows)},
            # Of the settings alone: a new or pruned epoch must not make the others look stale.
            data_version=dg.DataVersion(digest_json(entry.model_dump_json(exclude={"epochs"}))),
        )
        check = Check.of_offenders("none_waiting", series.waiting, blocking=False)
        yield from check_results(context, [check])

    @asset(
        converted_key,
        "A Hugging Face folder that has passed the gate. It outlives its checkpoint.",
        deps=[table_key],
        kinds={"huggingface", "safetensors"},
        partitions_def=partitions,
        checks=_GATE,
        pool=POOL,
    )
    def converted(context: dg.AssetExecutionContext) -> Events:
        key = context.partition_key
        if not (found := plan_series(entry, only=key).releases):
            raise InputError(f"{key} is no longer a whole, wanted checkpoint. Run {name}_plan.")
        done = _bring_up_to_date(found[0], try_again=PLANNED_TAG not in context.run.tags)
        yield dg.MaterializeResult(
            metadata=_metadata(found[0], done),
            data_version=dg.DataVersion(release_version(done.record)),
        )
        yield from check_results(context, done.checks)

    return [epochs, converted]


def release_version(record: Record) -> str:
    return digest_json([record["files"], record["verify"]])


def _bring_up_to_date(release: Release, *, try_again: bool) -> Conversion:
    if release.state == "fresh" and release.record:
        return Conversion(release.record, converted=False)
    if release.checkpoint is None:
        raise InputError(f"{release.settings.out_dir}: {release.reason}")
    if release.refusal and not try_again:
        headline = f"The gate refused {release.checkpoint.folder}, and it has not changed since."
        raise CheckError(headline, release.refusal)
    return convert(release.checkpoint, release.settings)


def _metadata(release: Release, done: Conversion) -> Metadata:
    record = done.record
    return {
        "path": dg.MetadataValue.path(release.settings.out_dir),
        "version": release_version(record),
        "converted_now": done.converted,
        **record["source"],
        **{name: record[name] for name in ("weights", "dtype", "tensors", "shards", "verify")},
        "size": readable_bytes(record["bytes"]),
        **{
            f"{check.name}_error": check.figure
            for check in done.checks
            if check.name in ("logits", "kv_cache") and check.figure is not None
        },
        "gate": table([{"result": str(check)} for check in done.checks]),
    }
