"""An embedding cache: sources -> the planned table -> its shards -> the published cache."""

from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import dagster as dg

from tensorkiln.assets import cache_metadata as describe
from tensorkiln.assets.encoding import AGREEMENT_CHECK, SAME, EncodingGroup, not_checked
from tensorkiln.assets.group import INPUTS_CHECK
from tensorkiln.assets.instance import partition_event, provenance, set_partitions, unmaterialized
from tensorkiln.assets.reporting import Events, plain_markdown
from tensorkiln.assets.runs import Run, keys_between
from tensorkiln.assets.sources import Source
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import KilnError
from tensorkiln.core.hub import model_stamps
from tensorkiln.core.status import Status
from tensorkiln.project.file import Project
from tensorkiln.project.lineage import Reference, references
from tensorkiln.resources import lease, torchrun
from tensorkiln.resources.encoder import EncoderResource
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.status import cache_status, rebuild_cost
from tensorkiln.store.update import writing
from tensorkiln.store.write import plan as plans
from tensorkiln.store.write.counts import Counts, counting, skip_warnings
from tensorkiln.store.write.guards import RebuildError
from tensorkiln.store.write.plan import CachePlan, pending_units, read_plan, required_plan
from tensorkiln.store.write.planner import plan_cache
from tensorkiln.store.write.publish import is_published, publish
from tensorkiln.text.settings import EmbedSettings

# It changes only with the tensors: Dagster shows another code version as unsynced.
_CODE_VERSION = "store-1"
_TABLE_CHECKS = {SAME: "The model and recipe are those that the cache was made with."}
_CACHE_CHECKS = AGREEMENT_CHECK | {
    "every_id_present": "Every planned id is in a sound shard.",
    "no_rows_skipped": "No bad input was left out.",
}


class CacheGroup(EncodingGroup[CacheSettings]):
    units = "shards"
    jobs = MappingProxyType(
        {
            "shards": (["shards"], "Build a range of shards, and publish nothing."),
            "build": (["shards", "cache"], "Build a range of shards, then publish."),
            "publish": (["cache"], "Build whatever is missing, then publish."),
            "rebuild": (
                ["cache"],
                "Accept another model or recipe. The old version stays readable.",
            ),
        }
    )

    def __init__(self, pipeline: Pipeline, name: str, entry: Any, project: Project) -> None:
        super().__init__(name, entry, project)
        self.pipeline, self.table = pipeline, f"{pipeline.subject}_table"
        self._encoder = f"tensorkiln_{name}_encoder"
        self._references = references(entry).values()
        self._resolved = partial(project.lineage.resolved, self.settings)
        self.resources[self._encoder] = EncoderResource.of(entry)

    @cached_property
    def sources(self) -> list[Source]:
        subject, entry = self.pipeline.subject, self.settings
        files = Source(
            self.key(f"{subject}_files"),
            f"The {subject} files that the cache follows.",
            "file",
            lambda: self.pipeline.stamps(entry),
        )
        encoder = Source(
            self.key("encoder"),
            f"The frozen model, {plain_markdown(str(entry.model))}, and its recipe.",
            "huggingface",
            lambda: model_stamps(self._resolved().model),
            entry.model_dump(mode="json", exclude=entry.compute_fields),
            deps=list(map(_asset_of, self._references)),
            metadata={"model": str(entry.model)},
            divisible=False,
        )
        return [files, encoder]

    def assets(self) -> list[dg.AssetsDefinition]:
        folder, sources = self.folder, [source.key.path[1] for source in self.sources]
        asset = partial(self.asset, code_version=_CODE_VERSION)
        encoding = partial(asset, pool=self.pool, resources=[torchrun.KEY, self._encoder])

        @asset(
            self.table,
            "Every input, validated, measured and given its shard. Loads no weights.",
            # So that Materialize all takes them in order. A pinned epoch outlasts the newer ones.
            deps=[*sources, *(_asset_of(one) for one in self._references if one.moves)],
            kinds={"arrow"},
            checks=_TABLE_CHECKS | INPUTS_CHECK,
        )
        def table(context: dg.AssetExecutionContext) -> Events:
            plan, _ = yield from self._plan(context)
            done = is_published(folder, plan) and not self._behind(context.instance, plan)
            done = done and self.shows(context.instance, "cache", plan.result)
            runs = [] if done else [Run(f"{self.name}_publish")]
            metadata = describe.table(self.pipeline, folder, plan)
            yield from self.planned(plan.spec.identity, metadata, runs)

        @encoding(
            "shards",
            "Checked safetensors files. A range of them is one run and one model load.",
            deps=[self.table],
            kinds={"pytorch", "safetensors"},
            checks=AGREEMENT_CHECK,
            partitions_def=self.partitions,
            backfill_policy=dg.BackfillPolicy.single_run(),
        )
        def shards(context: dg.AssetExecutionContext) -> Events:
            plan, settings = yield from self._plan(context)
            units = set(map(int, context.partition_keys))
            yield from self._build(context, settings, plan, units & {*pending_units(folder, plan)})
            stored = describe.stored_shards(folder, plan, units)
            for unit, metadata in describe.shards(folder, plan, stored).items():
                context.add_asset_metadata(metadata, context.asset_key, partition_key=str(unit))
            yield dg.MaterializeResult(data_version=dg.DataVersion(f"{plan.totals.content:x}"))
            yield describe.agreement(stored)

        @encoding(
            "cache",
            "The version that trainers read. It first builds any shard still missing.",
            # Dagster marks an asset as behind only for a change in its direct dependencies.
            deps=[*sources, self.table, "shards"],
            kinds={"safetensors"},
            checks=_CACHE_CHECKS,
        )
        def cache(context: dg.AssetExecutionContext) -> Events:
            plan, settings = yield from self._plan(context)
            new = not plans.is_committed(folder, plan)
            yield from self._build(context, settings, plan, self._behind(context.instance, plan))
            with writing(folder):
                catalogue = publish(folder, plan)
            plan = required_plan(folder)
            metadata = describe.cache(self.pipeline, folder, plan, catalogue, new=new)
            yield self.published(context, catalogue.version, metadata | self._release(settings))
            yield from describe.cache_checks(folder, plan, catalogue)

        return [table, shards, cache]

    def likely_keys(self) -> list[str]:
        plan = read_plan(self.folder)
        return list(map(str, plan.all_units if plan else [0]))

    def runs_between(self, instance: dg.DagsterInstance, first: str, last: str) -> list[Run]:
        keys = instance.get_dynamic_partitions(self.partitions_name)
        units = set(map(int, keys_between(self.name, keys, first, last)))
        completes = units >= set(pending_units(self.folder, required_plan(self.folder)))
        return [Run(f"{self.name}_{'build' if completes else 'shards'}", first, last)]

    def status(self, *, rehearsed: bool) -> Status:
        return cache_status(self.name, self.pipeline, self._resolved(), rebuild=self.auto)

    def warnings(self) -> list[str]:
        plan = read_plan(self.folder)
        return skip_warnings(self.folder, plan) if plan and is_published(self.folder, plan) else []

    def starting_early(self, *, rebuild: bool) -> AbstractContextManager[None]:
        """Planning prompts takes seconds to import transformers, and so does their encoder."""
        entry, compute = self.settings, self.project.settings.compute
        wanted = isinstance(entry, EmbedSettings) and entry.backend == "transformers"
        if not wanted or compute.launcher != "local" or (self.exists() and not rebuild):
            return nullcontext()
        launcher = torchrun.Torchrun.of(compute)
        return launcher.starting_early("tensorkiln.text.encoder", on_cpu=entry.device == "cpu")

    def counting(self) -> Callable[[], Counts]:
        return counting(self.pipeline, self.folder)

    def _release(self, settings: CacheSettings) -> dict[str, str]:
        reference, folder = references(self.settings).get("model"), Path(settings.model).name
        return {"release": f"{reference.name}: {folder}"} if reference else {}

    def _plan(
        self, context: dg.AssetExecutionContext
    ) -> Generator[Check, None, tuple[CachePlan, CacheSettings]]:
        settings = self._resolved().up_to(self.cutoff(context))
        rebuild, found = self.rebuilds(context), [not_checked(SAME)]
        try:
            with writing(self.folder):
                accept = partial(found.append, Check(SAME, True))
                plan = plan_cache(self.pipeline, settings, rebuild=rebuild, on_accepted=accept)
                set_partitions(context.instance, self.partitions_name, [*map(str, plan.all_units)])
        except RebuildError as error:
            cost = rebuild_cost(self.pipeline, settings)[0]
            raise self.undecided("cache", f"{error.summary} A rebuild would {cost}.") from None
        except KilnError:
            yield found[-1]
            raise
        yield Check(SAME, True)
        return plan, settings

    def _behind(self, instance: dg.DagsterInstance, plan: CachePlan) -> set[int]:
        """The units that are not built, or that Dagster does not know to be."""
        keys = list(map(str, plan.all_units))
        unknown = unmaterialized(instance, self.key("shards"), self.partitions, keys)
        return {*pending_units(self.folder, plan), *map(int, unknown)}

    def _build(
        self,
        context: dg.AssetExecutionContext,
        settings: CacheSettings,
        plan: CachePlan,
        units: set[int],
    ) -> Events:
        """Build those of the units that are missing, and report each one as it is finished."""
        missing, resources = units & set(pending_units(self.folder, plan)), context.resources
        instance, shards = context.instance, self.key("shards")
        tags = provenance(instance, _CODE_VERSION, self.key(self.table))

        def report(done: Iterable[int]) -> Events:
            stored = describe.stored_shards(self.folder, plan, done)
            for unit, metadata in describe.shards(self.folder, plan, stored).items():
                yield partition_event(instance, shards, str(unit), metadata, tags)

        def progress() -> Events:
            noted = missing & plans.noted_units(self.folder, plan)
            if done := {unit for unit in noted if plans.read_receipt(self.folder, plan, unit)}:
                missing.difference_update(done)
                yield from report(done)

        yield from report(units - missing)
        if not missing:
            return
        launcher, own = getattr(resources, torchrun.KEY), getattr(resources, lease.KEY)
        settings = getattr(resources, self._encoder).applied_to(settings)
        try:
            with writing(self.folder, team="dagster-builds"):
                for _ in launcher.build(context, own, self.pipeline, settings, sorted(missing)):
                    yield from progress()
        except (Exception, dg.DagsterExecutionInterruptedError):
            yield from progress()
            raise
        yield from progress()


def _asset_of(reference: Reference) -> dg.AssetKey:
    return dg.AssetKey([reference.name, reference.asset])
