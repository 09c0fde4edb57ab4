"""A training set: its data and pipeline -> the planned samples -> its caches -> the set."""

from collections.abc import Callable, Generator
from functools import cached_property, partial
from typing import Any

import dagster as dg

from tensorkiln.assets import cache_metadata, reporting
from tensorkiln.assets.group import INPUTS_CHECK, Group
from tensorkiln.assets.reporting import Events, Metadata, plain_markdown
from tensorkiln.assets.runs import REBUILD_TAG, Run
from tensorkiln.assets.sources import Source
from tensorkiln.core.checks import Check, CheckError
from tensorkiln.core.errors import InputError
from tensorkiln.core.fingerprint import Stamps, digest_json
from tensorkiln.core.hub import model_stamps
from tensorkiln.core.progress import each_line_once
from tensorkiln.core.status import Status
from tensorkiln.core.wording import counted, listing
from tensorkiln.project.file import Project
from tensorkiln.project.schema import SetEntry
from tensorkiln.resources import lease, torchrun
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.update import writing
from tensorkiln.store.write.counts import Counts, counting, forecast
from tensorkiln.store.write.guards import RebuildError
from tensorkiln.store.write.plan import is_committed, pending_units, planned_rows, required_plan
from tensorkiln.store.write.publish import publish
from tensorkiln.training.format import FEATURES, LATENTS, open_set
from tensorkiln.training.join import MismatchError
from tensorkiln.training.parts import Part, sources_of
from tensorkiln.training.prepare import Preparation, SetPlan
from tensorkiln.training.preview import preview_samples
from tensorkiln.vision.latents.info import summarise

_CODE_VERSION = "set-1"
_TEXT = "text"
_SAME, _MATCH = "same_model_and_recipe", "pictures_and_captions_match"
_TABLE_CHECKS = {
    _SAME: "The models and buckets are those that the caches were made with.",
    _MATCH: "Every picture has a caption and an id of its own, and every caption a picture.",
}
_CACHE_CHECKS = {"agrees_with_plain_pass": "Sampled rows match the whole model's plain pass."}
_SET_CHECKS = {"no_rows_skipped": "No picture or caption was left out."}
_CACHES = {
    LATENTS: "The VAE's latents of the pictures.",
    _TEXT: "The states of the captions, in a cache for each of the pipeline's text encoders.",
    FEATURES: "The image encoder's output.",
}


class SetGroup(Group[SetEntry]):
    verb, units, table = "encoded", "samples", "sample_table"

    def __init__(self, name: str, entry: SetEntry, project: Project) -> None:
        super().__init__(name, entry, project)
        self.pool, self.folder = project.settings.compute.pool, Folder(entry.out)
        self._caches = [one for one in _CACHES if one != FEATURES or entry.features]
        built = [*self._caches, "set"]
        self.jobs = {
            "publish": (built, "Build whatever the caches lack, then publish the set."),
            "rebuild": (built, "Accept another model. The old version stays readable."),
        }

    @cached_property
    def sources(self) -> list[Source]:
        entry = self.settings

        def files() -> Stamps:
            return {k: v for one, own in sources_of(entry) for k, v in one.stamps(own).items() if k}

        def models() -> Stamps:
            names = filter(None, [entry.pipeline, entry.features])
            return {f"{n}/{file}": one for n in names for file, one in model_stamps(n).items()}

        recipe = entry.model_dump(mode="json", exclude=entry.compute_fields)
        described = f"The frozen pipeline, {plain_markdown(entry.pipeline)}, and the set's options."
        # Neither is divisible: a picture that is taken early might get an outdated caption.
        return [
            Source(
                self.key("data_files"), "Pictures and captions.", "file", files, divisible=False
            ),
            Source(self.key("pipeline"), described, "huggingface", models, recipe, divisible=False),
        ]

    def assets(self) -> list[dg.AssetsDefinition]:
        sources = [source.key.path[1] for source in self.sources]
        asset = partial(self.asset, code_version=_CODE_VERSION)

        @asset(
            self.table,
            "Every picture with its captions, and a plan for each cache. Loads no weights.",
            deps=sources,
            kinds={"arrow"},
            checks=_TABLE_CHECKS | INPUTS_CHECK,
        )
        def table(context: dg.AssetExecutionContext) -> Events:
            self.cutoff(context)
            work = self._preparation(context)
            plan = yield from self._plan(work)
            record = work.fresh()
            done = record and self.shows(context.instance, "set", record["version"])
            identity = {name: one.spec.identity for name, (_, one) in plan.plans.items()}
            runs = [] if done else [Run(f"{self.name}_publish")]
            yield from self.planned(identity, _table_metadata(work, plan), runs)

        def cache(name: str) -> dg.AssetsDefinition:
            @asset(
                name,
                _CACHES[name],
                deps=[*sources, self.table],
                kinds={"pytorch", "safetensors"},
                checks=_CACHE_CHECKS,
                pool=self.pool,
                resources=[torchrun.KEY],
            )
            def build(context: dg.AssetExecutionContext) -> Events:
                work = self._preparation(context)
                parts = [p for p in work.parts if (p.name if p.name in _CACHES else _TEXT) == name]
                yield from _build(context, work, parts)

            return build

        @asset(
            "set",
            "The version that trainers read. It pins one version of each cache.",
            deps=[*sources, self.table, *self._caches],
            kinds={"arrow"},
            checks=_SET_CHECKS,
        )
        def published(context: dg.AssetExecutionContext) -> Events:
            work = self._preparation(context)
            record = work.fresh() or work.publish()
            pins = open_set(self.folder, None).spec.setup["caches"]
            metadata = {
                "dagster/row_count": record["samples"],
                "caches": dg.MetadataValue.json(pins),
            }
            metadata["path"] = dg.MetadataValue.path(str(self.folder.root))
            yield self.published(context, record["version"], metadata)
            yield Check.of_offenders("no_rows_skipped", record["left_out"], blocking=False)

        caches = list(map(cache, self._caches))
        return [table, *caches, published]

    def likely_keys(self) -> list[str]:
        return []

    def runs_between(self, instance: dg.DagsterInstance, first: str, last: str) -> list[Run]:
        raise InputError(f"{self.name} is a training set, which is built whole. Drop --partitions.")

    def status(self, *, rehearsed: bool) -> Status:
        work = Preparation(self.settings, rebuild=self.settings.rebuild == "auto")
        remedy = f"tensorkiln backfill {self.name}"
        if record := work.fresh():
            return Status("fresh", self.warnings(), counts={"samples": record["samples"]})
        try:
            with each_line_once():
                plan = work.plan(dry_run=True)
        except RebuildError as error:
            reasons = ["the model or recipe changed", *error.differences]
            return Status("stale", reasons, f"{remedy} --rebuild", {"needs_rebuild": True})
        counts = {part.name: forecast(part.pipeline, *plan.plans[part.name]) for part in work.parts}
        reasons = [
            f"{name}: {counted(one['encoded'], 'rows')} to encode"
            for name, one in counts.items()
            if one["encoded"]
        ]
        if removed := plan.joined.removed.total():
            reasons.append(f"{counted(removed, 'samples')} to remove")
        figures = {"samples": len(plan.joined.rows), "caches": counts}
        state: Any = "stale" if self.exists() else "missing"
        return Status(state, reasons or ["it has to be published again"], remedy, figures)

    def warnings(self) -> list[str]:
        left_out = Preparation(self.settings).record().get("left_out")
        return (
            [listing(f"{len(left_out):,} of the inputs are left out:", left_out)]
            if left_out
            else []
        )

    def exists(self) -> bool:
        return self.folder.current() is not None

    def conditions(self) -> object:
        own = self.settings.model_dump(mode="json", include=self.settings.compute_fields)
        return [own, self.settings.rebuild, self.project.settings.compute.model_dump(mode="json")]

    def counting(self) -> Callable[[], Counts]:
        parts = Preparation(self.settings).parts
        counters = {part.name: counting(part.pipeline, Folder(part.settings.out)) for part in parts}

        def counts() -> Counts:
            caches = {name: count() for name, count in counters.items()}
            return {
                "encoded": sum(one.get("encoded", 0) for one in caches.values()),
                "caches": caches,
            }

        return counts

    def _preparation(self, context: dg.AssetExecutionContext) -> Preparation:
        rebuild = self.settings.rebuild == "auto" or REBUILD_TAG in context.run.tags
        return Preparation(self.settings, rebuild=rebuild)

    def _plan(self, work: Preparation) -> Generator[Check, None, SetPlan]:
        try:
            with each_line_once():
                plan = work.plan()
        except RebuildError as error:
            detail = (
                f"{error.summary} To accept that, run the job {self.name}_rebuild, or tensorkiln "
                f"backfill {self.name} --rebuild. Or undo the change."
            )
            raise CheckError("The set needs a decision:", [Check(_SAME, False, detail)]) from None
        except MismatchError as error:
            yield Check(_SAME, True)
            yield Check.of_offenders(_MATCH, error.left_out, "The run's error has the remedies.")
            raise
        yield Check(_SAME, True)
        yield Check.of_offenders(
            _MATCH, plan.joined.left_out(), "They are skipped.", blocking=False
        )
        return plan


def _build(context: dg.AssetExecutionContext, work: Preparation, parts: list[Part]) -> Events:
    launcher, own = getattr(context.resources, torchrun.KEY), getattr(context.resources, lease.KEY)
    metadata: Metadata = {}
    versions, stored = [], cache_metadata.StoredShards()
    for part in parts:
        folder, plan = work.plan_cache(part)
        new = not is_committed(folder, plan)
        if units := pending_units(folder, plan):
            with writing(folder, team="dagster-builds"):
                list(launcher.build(context, own, part.pipeline, part.settings, units))
        with writing(folder):
            catalogue = publish(folder, plan)
        plan, prefix = required_plan(folder), f"{part.name}/" * (len(parts) > 1)
        shown = cache_metadata.cache(part.pipeline, folder, plan, catalogue, new=new)
        metadata |= {prefix + name.removeprefix("dagster/"): one for name, one in shown.items()}
        shards = cache_metadata.stored_shards(folder, plan, plan.all_units)
        stored |= dict(enumerate(shards.values(), len(stored)))
        versions.append(catalogue.version)
    yield dg.MaterializeResult(
        metadata=metadata, data_version=dg.DataVersion(digest_json(versions))
    )
    yield cache_metadata.agreement(stored)


def _table_metadata(work: Preparation, plan: SetPlan) -> Metadata:
    preview = preview_samples(work, plan)
    pending = {part.name: forecast(part.pipeline, *plan.plans[part.name]) for part in work.parts}
    return {
        "dagster/row_count": len(plan.joined.rows),
        "to_encode": dg.MetadataValue.json({name: one["encoded"] for name, one in pending.items()}),
        "bytes_to_write": sum(one["bytes"] for one in pending.values()),
        "contact_sheet": reporting.picture(preview.contact_sheet or b"", "Some of the samples"),
        "preview": reporting.table(preview.rows),
        **cache_metadata.groups(summarise(planned_rows(*plan.plans[LATENTS]))),
    }
