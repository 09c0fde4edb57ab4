"""The store's steps as a Dagster run takes them: plan and publish alone, builds side by side."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import dagster as dg

from tensorkiln.assets import cache_metadata
from tensorkiln.assets.group import Group
from tensorkiln.assets.instance import partition_keys, set_partitions, unmaterialized
from tensorkiln.assets.reporting import Events
from tensorkiln.assets.sources import Source
from tensorkiln.assets.tags import PLANNED_TAG
from tensorkiln.core.checks import Check, CheckError
from tensorkiln.core.hub import model_stamps
from tensorkiln.embedders import Embedder
from tensorkiln.resources import lease, torchrun
from tensorkiln.store.catalogue import Catalogue
from tensorkiln.store.folder import Folder
from tensorkiln.store.guards import RebuildError
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.plan import Plan, pending_units, read_plan, required_plan
from tensorkiln.store.planner import plan_cache
from tensorkiln.store.publish import publish
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.status import rebuild_status
from tensorkiln.store.update import writing


@dataclass(frozen=True)
class CacheSteps(Group[CacheSettings]):
    embedder: Embedder

    @property
    def pipeline(self) -> Pipeline:
        return self.embedder.pipeline

    @property
    def table_key(self) -> dg.AssetKey:
        return self.key(f"{self.embedder.subject}_table")

    @cached_property
    def sources(self) -> list[Source]:
        files = Source(
            self.key(f"{self.embedder.subject}_files"),
            f"The {self.embedder.subject} files that the cache follows.",
            {"file"},
            lambda: self.pipeline.stamps(self.settings),
        )
        encoder = Source(
            self.key("encoder"),
            "The frozen model, and the recipe that it is used with.",
            {"huggingface"},
            lambda: model_stamps(self.settings.model),
            self.settings.model_dump(mode="json", exclude=self.settings.compute_fields),
        )
        return [files, encoder]

    @property
    def folder(self) -> Folder:
        return Folder(self.settings.out)

    @property
    def encoder_key(self) -> str:
        return f"tensorkiln_{self.name}_encoder"

    @cached_property
    def partitions(self) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=f"{self.name}_shards")

    def plan(self, instance: dg.DagsterInstance, *, rebuild: bool = False) -> Plan:
        with writing(self.folder):
            try:
                plan = plan_cache(self.pipeline, self.settings, rebuild=rebuild)
            except RebuildError as error:
                status = rebuild_status(self.name, self.pipeline, self.settings, error)
                detail = "\n    ".join([*status.reasons, f"remedy: {status.remedy}"])
                check = Check("same_model_and_recipe", False, detail)
                raise CheckError(f"{self.settings.out} needs a decision:", [check]) from error
            set_partitions(instance, self.partitions, [str(unit) for unit in plan.units])
        return plan

    def plan_for(self, context: dg.AssetExecutionContext) -> Plan:
        """A run that was started by hand plans for itself."""
        planned = read_plan(self.folder, verify=True) if PLANNED_TAG in context.run.tags else None
        return planned or self.plan(context.instance)

    def build(self, context: dg.AssetExecutionContext, units: Iterable[int]) -> Events:
        """Build those of the units that are missing. On a failure, report the finished ones."""
        try:
            with writing(self.folder, team="dagster-builds"):
                pending = set(pending_units(self.folder, required_plan(self.folder)))
                if missing := sorted(pending.intersection(units)):
                    resources = context.resources
                    settings = getattr(resources, self.encoder_key).applied_to(self.settings)
                    getattr(resources, torchrun.KEY).build(
                        context, getattr(resources, lease.KEY), self.pipeline, settings, missing
                    )
        except (Exception, dg.DagsterExecutionInterruptedError):
            # Dagster marks a whole range as failed, save what was reported on its own.
            yield from self.report_shards(required_plan(self.folder), units)
            raise

    def report_shards(self, plan: Plan, units: Iterable[int]) -> Events:
        built = plan.units.keys() - pending_units(self.folder, plan)
        stored = cache_metadata.stored_shards(self.folder, plan, built & set(units))
        for unit, metadata in cache_metadata.shards(self.folder, plan, stored).items():
            yield dg.AssetMaterialization(
                self.key("shards"), partition=str(unit), metadata=metadata
            )

    def behind(self, instance: dg.DagsterInstance, plan: Plan) -> set[int]:
        """The units that are not built, or that Dagster does not know to be."""
        keys = partition_keys(instance, self.partitions)
        unknown = map(int, unmaterialized(instance, self.key("shards"), self.partitions, keys))
        return {*pending_units(self.folder, plan), *unknown} & plan.units.keys()

    def publish(self, plan: Plan) -> Catalogue:
        with writing(self.folder):
            return publish(self.folder, plan)
