"""A training set: its data and pipeline -> the planned samples -> its caches -> the set."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import dagster as dg

from tensorkiln.assets import cache_metadata, reporting
from tensorkiln.assets.encoding import AGREEMENT_CHECK, SAME, EncodingGroup, not_checked
from tensorkiln.assets.group import INPUTS_CHECK
from tensorkiln.assets.instance import shown
from tensorkiln.assets.reporting import Events, Metadata, plain_markdown
from tensorkiln.assets.runs import Run
from tensorkiln.assets.sources import Source
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files.records import Json
from tensorkiln.core.fingerprint import Stamps
from tensorkiln.core.hub import model_stamps
from tensorkiln.core.progress import each_line_once
from tensorkiln.core.status import State, Status
from tensorkiln.core.wording import counted, left_out_warnings
from tensorkiln.project.file import Project
from tensorkiln.project.schema import SetEntry
from tensorkiln.resources import lease, torchrun
from tensorkiln.store.format.catalogue import Catalogue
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
_MATCH = "pictures_and_captions_match"
_TABLE_CHECKS = {
    SAME: "The models and buckets are those that the caches were made with.",
    _MATCH: "Every picture has a caption and an id of its own, and every caption a picture.",
}
_SET_CHECKS = {"no_rows_skipped": "No picture or caption was left out."}
_CACHES = {
    LATENTS: "The VAE's latents of the pictures.",
    _TEXT: "The states of the captions, in a cache for each of the pipeline's text encoders.",
    FEATURES: "The image encoder's output.",
}


class SetGroup(EncodingGroup[SetEntry]):
    units, table = "samples", "sample_table"

    def __init__(self, name: str, entry: SetEntry, project: Project) -> None:
        super().__init__(name, entry, project)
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
        encoding = partial(asset, pool=self.pool, resources=[torchrun.KEY])

        @asset(
            self.table,
            "Every picture with its captions, and a plan for each cache. Loads no weights.",
            deps=sources,
            kinds={"arrow"},
            checks=_TABLE_CHECKS | INPUTS_CHECK,
        )
        def table(context: dg.AssetExecutionContext) -> Events:
            with self._preparing(context) as work:
                plan = yield from _plan(work)
                record = work.fresh()
            done = record and self._shows_all(context.instance, record["version"])
            identity = {name: one.spec.identity for name, (_, one) in plan.plans.items()}
            runs = [] if done else [Run(f"{self.name}_publish")]
            yield from self.planned(identity, _table_metadata(work, plan), runs)

        def cache(name: str) -> dg.AssetsDefinition:
            @encoding(
                name,
                _CACHES[name],
                deps=[*sources, self.table],
                kinds={"pytorch", "safetensors"},
                checks=AGREEMENT_CHECK,
                reads_all=False,
            )
            def build(context: dg.AssetExecutionContext) -> Events:
                metadata: Metadata = {}
                versions, stored = [], cache_metadata.StoredShards()
                with self._preparing(context) as work:
                    parts = [one for one in work.parts if _asset_of(one) == name]
                    for part in parts:
                        catalogue, new = _build(context, work, part)
                        plan = required_plan(folder := Folder(part.settings.out))
                        own = cache_metadata.cache(part.pipeline, folder, plan, catalogue, new=new)
                        metadata |= own if len(parts) == 1 else _named_after(part, own)
                        shards = cache_metadata.stored_shards(folder, plan, plan.all_units)
                        stored |= dict(enumerate(shards.values(), len(stored)))
                        versions.append(catalogue.version)
                yield self.published(context, " ".join(versions), metadata)
                yield cache_metadata.agreement(stored)

            return build

        @encoding(
            "set",
            "The version that trainers read. It first builds whatever its caches still lack.",
            # By key: each cache has a check of the same name, and one result is not of them all.
            deps=[*sources, self.table, *map(self.key, self._caches)],
            kinds={"arrow"},
            checks=_SET_CHECKS,
        )
        def published(context: dg.AssetExecutionContext) -> Events:
            with self._preparing(context) as work:
                yield from _plan(work)
                if not (record := work.fresh()):
                    # A file may have come since, or another set may have updated a shared cache.
                    for part in work.parts:
                        _build(context, work, part)
                    record = work.publish()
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
        work = Preparation(self.settings, rebuild=self.auto)
        remedy = f"tensorkiln backfill {self.name}"
        if record := work.fresh():
            return Status("fresh", _left_out(record), counts={"samples": record["samples"]})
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
        state: State = "stale" if self.exists() else "missing"
        return Status(state, reasons or ["it has to be published again"], remedy, figures)

    def warnings(self) -> list[str]:
        return _left_out(Preparation(self.settings).record())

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

    @contextmanager
    def _preparing(self, context: dg.AssetExecutionContext) -> Iterator[Preparation]:
        self.cutoff(context)  # neither source is divisible, so this waits for all, or raises
        try:
            with each_line_once():
                yield Preparation(self.settings, rebuild=self.rebuilds(context))
        except RebuildError as error:
            raise self.undecided("set", error.summary) from None

    def _shows_all(self, instance: dg.DagsterInstance, version: str) -> bool:
        """A cache's version is taken as it is shown: a shared one moves on without this set."""
        versions = {name: shown(instance, self.key(name), "version") for name in self._caches}
        return all(self.shows(instance, *one) for one in (versions | {"set": version}).items())


def _plan(work: Preparation) -> Generator[Check, None, SetPlan]:
    try:
        plan = work.plan()
    except MismatchError as error:
        yield Check(SAME, True)
        yield Check.of_offenders(_MATCH, error.left_out, "The run's error has the remedies.")
        raise
    except KilnError:
        yield from map(not_checked, _TABLE_CHECKS)
        raise
    yield Check(SAME, True)
    yield Check.of_offenders(_MATCH, plan.joined.left_out(), "They are skipped.", blocking=False)
    return plan


def _build(
    context: dg.AssetExecutionContext, work: Preparation, part: Part
) -> tuple[Catalogue, bool]:
    """The cache's version, and whether it is this call that published it."""
    launcher, own = getattr(context.resources, torchrun.KEY), getattr(context.resources, lease.KEY)
    folder, plan = work.plan_cache(part)
    new = not is_committed(folder, plan)
    if units := pending_units(folder, plan):
        with writing(folder, team="dagster-builds"):
            list(launcher.build(context, own, part.pipeline, part.settings, units))
    with writing(folder):
        return publish(folder, plan), new


def _asset_of(part: Part) -> str:
    return part.name if part.name in _CACHES else _TEXT


def _named_after(part: Part, metadata: Metadata) -> Metadata:
    return {f"{part.name}/{name.removeprefix('dagster/')}": one for name, one in metadata.items()}


def _left_out(record: Json) -> list[str]:
    return left_out_warnings(record.get("left_out", []))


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
