"""A series of releases: training run -> its checkpoints -> one checked folder for each."""

from collections import Counter
from functools import cached_property, partial
from types import MappingProxyType

import dagster as dg

from tensorkiln.assets.group import INPUTS_CHECK, Group
from tensorkiln.assets.instance import set_partitions, shown, unmaterialized
from tensorkiln.assets.reporting import Events, Metadata, rounded, table
from tensorkiln.assets.runs import PLAN_TAG, Run, keys_between
from tensorkiln.assets.sources import Source
from tensorkiln.checkpoints.convert import Conversion, convert, refused_before
from tensorkiln.checkpoints.record import FORMAT_VERSION, Record
from tensorkiln.checkpoints.series import (
    Release,
    plan_series,
    series_status,
    series_warnings,
    source_files,
)
from tensorkiln.checkpoints.settings import SeriesSettings
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.paths import destination
from tensorkiln.core.fingerprint import digest_json, stamps_of
from tensorkiln.core.status import Status
from tensorkiln.core.wording import readable_bytes
from tensorkiln.storage.published import is_sent, send, unless_unsent

_GATE = {
    "tensors": "Every tensor is accounted for, finite, and equal to its source after the cast.",
    "loads": "Its library loads it with nothing missing, unexpected or re-initialised.",
    "logits": "Its logits match the witness, or an independent forward pass.",
    "kv_cache": "Decoding with a KV cache equals the full forward pass.",
}


class SeriesGroup(Group[SeriesSettings]):
    verb, units, table = "converted", "epochs", "epochs"
    jobs = MappingProxyType({"convert": (["converted"], "Convert, check and publish one epoch.")})
    pool = "tensorkiln_convert"  # a conversion uses every core and the disk, so epochs take turns

    @cached_property
    def sources(self) -> list[Source]:
        run = Source(
            self.key("training_run"),
            "The trainer's saved checkpoints, settings and tokenizer.",
            "pytorch",
            lambda: stamps_of(source_files(self.settings)),
            self.settings.model_dump(mode="json"),
        )
        return [run]

    def assets(self) -> list[dg.AssetsDefinition]:
        entry, asset = (
            self.settings,
            partial(self.asset, code_version=f"conversion-{FORMAT_VERSION}"),
        )

        @asset(
            self.table,
            "Each checkpoint: released, to be converted or waiting, and why.",
            deps=["training_run"],
            kinds={"python"},
            checks={"none_waiting": "Every wanted checkpoint is whole."} | INPUTS_CHECK,
        )
        def epochs(context: dg.AssetExecutionContext) -> Events:
            series = plan_series(entry)
            releases, left_out = series.releases, series.unused + series.waiting
            set_partitions(context.instance, self.partitions_name, [one.key for one in releases])
            recipe = entry.model_dump_json(exclude={"epochs"})
            yield from self.planned(
                recipe, _table(releases), self._runs(context.instance, releases)
            )
            yield Check.of_offenders("none_waiting", left_out, blocking=False)

        @asset(
            "converted",
            "A Hugging Face folder that has passed the gate. It outlives its checkpoint.",
            deps=[self.table],
            kinds={"huggingface", "safetensors"},
            partitions_def=self.partitions,
            partition_label="epoch",
            checks=_GATE,
            pool=self.pool,
        )
        def converted(context: dg.AssetExecutionContext) -> Events:
            key, run = context.partition_key, context.run
            if not (found := plan_series(entry, only=key).releases):
                raise InputError(f"{key} is no longer whole and wanted. Run {self.name}_plan.")
            by_hand = PLAN_TAG not in run.tags or run.parent_run_id is not None
            done = _bring_up_to_date(found[0], try_again=by_hand)
            metadata = _metadata(found[0], done) | send(found[0].settings.out_dir)
            yield self.published(context, _version(done.record), metadata)
            yield from done.checks

        return [epochs, converted]

    def likely_keys(self) -> list[str]:
        return [release.key for release in plan_series(self.settings, dry_run=True).releases]

    def runs_between(self, instance: dg.DagsterInstance, first: str, last: str) -> list[Run]:
        keys = keys_between(self.name, self.likely_keys(), first, last)
        return [Run(f"{self.name}_convert", key) for key in keys]

    def status(self, *, rehearsed: bool) -> Status:
        status = series_status(self.name, self.settings, rehearsed=rehearsed)
        if not destination(self.settings.out_dir):
            return status
        releases = plan_series(self.settings, dry_run=True).releases
        return unless_unsent(status, self.name, [one.settings.out_dir for one in releases])

    def warnings(self) -> list[str]:
        return series_warnings(self.settings)

    def _runs(self, instance: dg.DagsterInstance, releases: list[Release]) -> list[Run]:
        """Those that will fail come last, so that their checks are the ones on show."""
        asset = self.key("converted")
        unknown = unmaterialized(instance, asset, self.partitions, [one.key for one in releases])
        return [
            Run(f"{self.name}_convert", one.key)
            for one in sorted(releases, key=lambda one: one.state == "blocked")
            if one.state != "fresh"
            or one.key in unknown
            or not is_sent(one.settings.out_dir)
            or shown(instance, asset, "version", one.key) != (one.record and _version(one.record))
        ]


def _version(record: Record) -> str:
    return digest_json([record["files"], record["verify"]])


def _bring_up_to_date(release: Release, *, try_again: bool) -> Conversion:
    if release.state == "fresh" and release.record:
        return Conversion(release.record, converted=False)
    if release.checkpoint is None:
        raise InputError(f"{release.settings.out_dir}: {release.reason}")
    if release.refusal and not try_again:
        raise refused_before(release.checkpoint, release.refusal)
    return convert(release.checkpoint, release.settings, keep_refusal=True)


def _table(releases: list[Release]) -> Metadata:
    rows = [{"partition": one.key, "state": one.state, "reason": one.reason} for one in releases]
    counts = Counter[str](one.state for one in releases)
    return {"dagster/row_count": len(rows), **counts, "newest_first": table(rows[::-1])}


def _metadata(release: Release, done: Conversion) -> Metadata:
    record = done.record
    return {
        "epoch": release.key,
        "path": dg.MetadataValue.path(release.settings.out_dir),
        "converted_now": done.converted,
        **record["source"],
        **{name: record[name] for name in ("weights", "dtype", "tensors", "shards", "verify")},
        "size": readable_bytes(record["bytes"]),
        **{
            f"{check.name}_error": rounded(check.figure)
            for check in done.checks
            if check.name in ("logits", "kv_cache") and check.figure is not None
        },
        "gate": table([{"result": str(check)} for check in done.checks]),
    }
