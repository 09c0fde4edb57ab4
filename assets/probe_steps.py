"""The probe pipeline's steps as a Dagster run takes them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property

import dagster as dg

from tensorkiln.assets import probe_metadata
from tensorkiln.assets.group import Group
from tensorkiln.assets.instance import partition_keys, set_partitions, unmaterialized
from tensorkiln.assets.reporting import Events
from tensorkiln.assets.sources import Source, combined_version
from tensorkiln.assets.tags import PLANNED_TAG
from tensorkiln.core.fingerprint import stamps_of
from tensorkiln.probes.plan import Item, Plan, fingerprints, writing
from tensorkiln.probes.publish import require_prompts
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.sources import wanted_snapshots
from tensorkiln.probes.update import build_needed


def key_of(item: Item) -> dg.MultiPartitionKey:
    return dg.MultiPartitionKey({"family": item.family, "prompt": str(item.prompt_id)})


class ProbeSteps(Group[ProbeSettings]):
    @cached_property
    def prompts(self) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=f"{self.name}_prompts")

    @cached_property
    def partitions(self) -> dg.MultiPartitionsDefinition:
        families = dg.StaticPartitionsDefinition(list(self.settings.every_family()))
        return dg.MultiPartitionsDefinition({"family": families, "prompt": self.prompts})

    @cached_property
    def sources(self) -> list[Source]:
        return [self._source(family) for family in self.settings.every_family()]

    def _source(self, family: str) -> Source:
        settings = self.settings
        return Source(
            self.key(f"{family}_snapshots"),
            f"The hidden states that were recorded from {family}.",
            {"file"},
            lambda: stamps_of(wanted_snapshots(settings, family)),
            [fingerprints(settings, family, []), settings.max_prompts, str(settings.output_root)],
        )

    def sources_version(self) -> str:
        return combined_version(source.look() for source in self.sources)

    def prompt_keys(self, instance: dg.DagsterInstance) -> Sequence[str]:
        return partition_keys(instance, self.prompts)

    def writing(self, context: dg.AssetExecutionContext) -> AbstractContextManager[Plan]:
        """A run that follows a planning run keeps to its prompts, whatever has arrived since."""
        planned = set(map(int, self.prompt_keys(context.instance)))
        return writing(self.settings, planned if PLANNED_TAG in context.run.tags else None)

    def add_partitions(self, instance: dg.DagsterInstance, plan: Plan) -> None:
        require_prompts(plan)
        prompt_ids = sorted({item.prompt_id for item in plan.wanted})
        set_partitions(instance, self.prompts, [str(prompt_id) for prompt_id in prompt_ids])

    def behind(self, instance: dg.DagsterInstance, plan: Plan) -> list[Item]:
        """The items that are not built, or that Dagster does not know to be."""
        keys = [key_of(item) for item in plan.wanted]
        unknown = unmaterialized(instance, self.key("items"), self.partitions, keys)
        return [item for item in plan.wanted if not item.is_good or key_of(item) in unknown]

    def build(self, plan: Plan, items: list[Item]) -> Events:
        """On a failure, report the good ones: Dagster marks the rest of the range as failed."""
        try:
            build_needed(plan, items)
        except (Exception, dg.DagsterExecutionInterruptedError):
            yield from self.report_items(plan, items)
            raise

    def report_items(self, plan: Plan, items: list[Item]) -> Events:
        for item in items:
            if item.is_good:
                metadata = probe_metadata.item(plan, item)
                yield dg.AssetMaterialization(
                    self.key("items"), partition=key_of(item), metadata=metadata
                )
