"""A probe dataset: snapshots -> their table -> the items -> the manifest -> the report."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from types import MappingProxyType

import dagster as dg

from tensorkiln.assets import probe_metadata as describe
from tensorkiln.assets.group import INPUTS_CHECK, Group
from tensorkiln.assets.instance import partition_event, provenance, set_partitions, unmaterialized
from tensorkiln.assets.reporting import Events
from tensorkiln.assets.runs import Run, keys_between
from tensorkiln.assets.sources import Source
from tensorkiln.core.checks import Check, require_passed
from tensorkiln.core.errors import InputError
from tensorkiln.core.fingerprint import stamps_of
from tensorkiln.core.status import Status
from tensorkiln.core.wording import some
from tensorkiln.probes.report.refresh import report as write_report
from tensorkiln.probes.report.refresh import report_is_fresh
from tensorkiln.probes.settings import ProbeSettings, plain_name
from tensorkiln.probes.snapshots.sources import quiet_prompts, wanted_snapshots
from tensorkiln.probes.status import probe_status, probe_warnings
from tensorkiln.probes.update import build_needed
from tensorkiln.probes.write import checks
from tensorkiln.probes.write.plan import Item, ProbePlan, fingerprints, plan, writing
from tensorkiln.probes.write.publish import is_published, publish, require_prompts
from tensorkiln.storage.published import is_sent, send, unless_unsent

_CODE_VERSION = "probes-1"


class ProbeGroup(Group[ProbeSettings]):
    verb, units, table = "built", "prompts", "snapshot_table"
    jobs = MappingProxyType(
        {
            "items": (["items"], "Build a range of items, and publish nothing."),
            "publish": (["manifest", "report"], "Build what is missing, then publish."),
        }
    )

    @cached_property
    def sources(self) -> list[Source]:
        entry = self.settings
        return [
            Source(
                self.key(f"{plain_name(family)}_snapshots"),
                f"The hidden states that were recorded from {family}.",
                "file",
                partial(lambda name: stamps_of(wanted_snapshots(entry, name)), family),
                [fingerprints(entry, family, []), entry.max_prompts, str(entry.output_root)],
                divisible=entry.max_prompts == "all",
            )
            for family in entry.every_family()
        ]

    @cached_property
    def _grid(self) -> dg.MultiPartitionsDefinition:
        families = dg.StaticPartitionsDefinition(list(self.settings.every_family()))
        return dg.MultiPartitionsDefinition({"family": families, "prompt": self.partitions})

    def assets(self) -> list[dg.AssetsDefinition]:
        sources = [source.key.path[1] for source in self.sources]
        asset = partial(self.asset, code_version=_CODE_VERSION)

        @asset(
            self.table,
            "Each family and prompt: fresh, to be built or waiting, and why.",
            deps=sources,
            kinds={"python"},
            checks=INPUTS_CHECK,
        )
        def table(context: dg.AssetExecutionContext) -> Events:
            with self._writing(context) as plan:
                shows = partial(self.shows, context.instance, version=describe.version(plan))
                done = not self._behind(context.instance, plan) and is_published(plan)
                done = done and report_is_fresh(plan) and shows("manifest") and shows("report")
                done = done and is_sent(self.settings.output_root)
            runs = [] if done else [Run(f"{self.name}_publish")]
            recipe = [source.settings for source in self.sources]
            yield from self.planned(recipe, describe.snapshot_table(plan), runs)

        @asset(
            "items",
            "Checked float16 features of one family and prompt. A range is one run.",
            deps=[self.table],
            kinds={"pytorch"},
            checks=checks.ITEM_CHECKS,
            partitions_def=self._grid,
            backfill_policy=dg.BackfillPolicy.single_run(),
        )
        def items(context: dg.AssetExecutionContext) -> Events:
            keys = set(context.partition_keys)
            with self._writing(context) as plan:
                chosen = [item for item in plan.wanted if _key(item) in keys]
                yield from self._build(context, plan, chosen)
            if gone := sorted(keys - set(map(_key, chosen))):
                raise InputError(f"{some(gone)} left the dataset. Choose other partitions.")
            if not all(item.is_good for item in chosen):
                raise InputError(checks.describe_bad(checks.item_checks(chosen)))
            for item in chosen:
                context.add_asset_metadata(describe.item(plan, item), partition_key=_key(item))
            yield dg.MaterializeResult(data_version=describe.content_version(chosen))

        @asset(
            "manifest",
            "The dataset that readers open. It first builds any item still missing.",
            # Dagster marks an asset as behind only for a change in its direct dependencies.
            deps=[*sources, self.table, "items"],
            kinds={"json"},
            checks={"every_item_good": "Every item is built and has passed."}
            | checks.DATASET_CHECKS,
        )
        def manifest(context: dg.AssetExecutionContext) -> Events:
            with self._writing(context) as plan:
                yield from self._build(context, plan, self._behind(context.instance, plan))
                results = [_every_item_good(plan), *checks.dataset_checks(plan.wanted)]
                require_passed("The manifest was not written:", results)
                publish(plan)
            yield self.published(context, describe.version(plan), describe.manifest(plan))
            yield from results

        @asset(
            "report",
            "By family and role: feature norms, and cosines between steps and chunks.",
            deps=["manifest"],
            kinds={"parquet", "matplotlib"},
        )
        def report(context: dg.AssetExecutionContext) -> Events:
            with writing(self.settings) as plan:
                if not any(item.state == "fresh" for item in plan.items):
                    raise InputError("The dataset has no fresh item. Materialize the manifest.")
                write_report(plan)
                metadata = describe.report(plan) | send(self.settings.output_root)
            yield self.published(context, describe.version(plan), metadata)

        return [table, items, manifest, report]

    def likely_keys(self) -> list[str]:
        return _prompt_keys(plan(self.settings))

    def runs_between(self, instance: dg.DagsterInstance, first: str, last: str) -> list[Run]:
        """A run for each family. Fresh items that lie between the chosen ones are not built."""
        current, keys = plan(self.settings), instance.get_dynamic_partitions(self.partitions_name)
        prompts = keys_between(self.name, sorted(keys, key=int), first, last)
        ends = min(prompts, key=keys.index), max(prompts, key=keys.index)
        runs = [
            Run(f"{self.name}_items", *(f"{family}|{end}" for end in ends))
            for family in self.settings.every_family()
        ]
        rest = all(item.is_good or str(item.prompt_id) in prompts for item in current.wanted)
        return [*runs, Run(f"{self.name}_publish")] if rest else runs

    def status(self, *, rehearsed: bool) -> Status:
        status = probe_status(self.name, self.settings)
        return unless_unsent(status, self.name, [self.settings.output_root])

    def warnings(self) -> list[str]:
        return probe_warnings(self.settings)

    @contextmanager
    def _writing(self, context: dg.AssetExecutionContext) -> Iterator[ProbePlan]:
        only, instance = None, context.instance
        if cutoff := self.cutoff(context):  # a prompt that is in the dataset stays there
            taken = map(int, instance.get_dynamic_partitions(self.partitions_name))
            only = quiet_prompts(self.settings, cutoff).union(taken)
        with writing(self.settings, only) as plan:
            require_prompts(plan)
            set_partitions(instance, self.partitions_name, _prompt_keys(plan))
            yield plan

    def _behind(self, instance: dg.DagsterInstance, plan: ProbePlan) -> list[Item]:
        """The items that are not built, or that Dagster does not know to be."""
        keys = list(map(_key, plan.wanted))
        unknown = unmaterialized(instance, self.key("items"), self._grid, keys)
        return [item for item in plan.wanted if not item.is_good or _key(item) in unknown]

    def _build(
        self, context: dg.AssetExecutionContext, plan: ProbePlan, items: list[Item]
    ) -> Events:
        """Build those of the items that need it, and report each good one as it is finished."""
        found, instance = [item for item in items if item.is_good], context.instance
        tags = provenance(instance, _CODE_VERSION, self.key(self.table))
        for built, some_items in ((False, found), (True, build_needed(plan, items))):
            for item in (item for item in some_items if item.is_good):
                metadata = describe.item(plan, item) | {"built_now": built}
                yield partition_event(instance, self.key("items"), _key(item), metadata, tags)
        # Of all the items: Dagster keeps one result, and a good family must not hide a bad one.
        yield from checks.item_checks(plan.wanted)


def _key(item: Item) -> dg.MultiPartitionKey:
    return dg.MultiPartitionKey({"family": item.family, "prompt": str(item.prompt_id)})


def _prompt_keys(plan: ProbePlan) -> list[str]:
    return list(map(str, sorted({item.prompt_id for item in plan.wanted})))


def _every_item_good(plan: ProbePlan) -> Check:
    offenders = [f"{item.name}: {item.reason}" for item in plan.wanted if not item.is_good]
    return Check.of_offenders("every_item_good", offenders, " ".join(offenders[:3]))
