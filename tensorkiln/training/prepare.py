"""A set's four steps: plan every cache, build them one by one, check the join, and publish."""

import gc
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files.records import Json
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.progress import each_line_once, log
from tensorkiln.core.ranks import rank
from tensorkiln.core.wording import left_out_warnings
from tensorkiln.sources.media.location import copy_group, copy_suffix
from tensorkiln.sources.prompts.settings import DEFAULT_CAPTION
from tensorkiln.sources.prompts.sources import variant_group
from tensorkiln.store.format.catalogue import Catalogue
from tensorkiln.store.format.folder import LOCK, Folder
from tensorkiln.store.format.rows import Row
from tensorkiln.store.format.shards import unsound_shards
from tensorkiln.store.format.tables import Table
from tensorkiln.store.format.versions import open_version
from tensorkiln.store.update import fresh_plan, planned, update
from tensorkiln.store.write.counts import Counts, forecast
from tensorkiln.store.write.guards import removal_limit, require_few_removed, require_few_skipped
from tensorkiln.store.write.listing import is_listed
from tensorkiln.store.write.plan import CachePlan, planned_rows, skipped_inputs
from tensorkiln.store.write.planner import inputs_digest
from tensorkiln.store.write.recovery import restore, restore_records
from tensorkiln.training.format import FEATURES, FORMAT, LATENTS, current_set, pins_of
from tensorkiln.training.join import Joined, join, removed_from
from tensorkiln.training.parts import Part, find_parts
from tensorkiln.training.publish import publish_set, require_place_for_set
from tensorkiln.training.settings import PrepareSettings
from tensorkiln.vision.latents.info import summarise

_PREPARED = ".kiln/prepared.json"
"""The inputs of the current version, and what it left out."""
_FOR_SETS = ".kiln/for-sets.json"
"""In a cache that sets may change at will, since each pins the version that it needs."""
_IDLE = {"encoded": 0, "copied": 0, "shards": 0, "bytes": 0}


@dataclass(frozen=True)
class SetPlan:
    plans: dict[str, tuple[Folder, CachePlan]]
    joined: Joined


class Preparation:
    def __init__(self, settings: PrepareSettings, *, rebuild: bool = False) -> None:
        self.settings, self.folder, self._rebuild = settings, Folder(settings.out), rebuild
        self.earlier = current_set(self.folder)
        require_place_for_set(self.folder)
        self.parts, self._facts = find_parts(
            settings, self.earlier.spec.setup if self.earlier else {}
        )

    def record(self) -> Json:
        return self.folder.record(_PREPARED)

    def fresh(self) -> Json | None:
        """The record of the current version, if there is nothing to do."""
        record, current = self.record(), self.earlier
        if not current or record.get("version") != current.version:
            return None
        digests = [inputs_digest(part.pipeline, part.settings) for part in self.parts]
        if record["inputs"] != self._inputs(digests):
            return None
        dry, setup = Folder(self.folder.root, dry=True), current.spec.setup
        try:
            pinned = [pin.find(self.folder.root, setup) for pin in pins_of(setup).values()]
        except KilnError:
            return None
        damaged = any(unsound_shards(cache, found.files) for cache, found in pinned)
        return None if damaged or any(restore(dry, current, thorough=False)) else record

    def plan(self, *, dry_run: bool = False) -> SetPlan:
        """All that can stop a run is found here, before any model is loaded."""
        plans = {part.name: self.plan_cache(part, dry_run=dry_run) for part in self.parts}
        pictures, captions = (planned_rows(*plans[part.name]) for part in self.parts[:2])
        return SetPlan(plans, self._join(plans, pictures, captions))

    def plan_cache(self, part: Part, *, dry_run: bool = False) -> tuple[Folder, CachePlan]:
        folder = Folder(part.settings.out, dry_run)
        marked = folder.exists(_FOR_SETS)
        if self.settings.caches and not marked and folder.current():
            raise InputError(
                f"{folder.root} is a cache that no set made, and this set would replace its rows. "
                "Give --caches another folder."
            )
        plan = planned(part.pipeline, part.settings, folder, rebuild=self.accepts_change(part))
        if not marked:
            folder.write_record(_FOR_SETS, {}, FORMAT)
        require_few_skipped(folder, skipped_inputs(folder, plan), plan.max_skipped)
        return folder, plan

    def accepts_change(self, part: Part) -> bool:
        """A shared cache may now hold another set's model, which is no change to this set."""
        if self._rebuild or not self.settings.caches:
            return self._rebuild
        folder = Folder(part.settings.out)
        current = open_version(folder, folder.current())
        own = self.earlier.spec.identity.get(part.name) if self.earlier else None
        return not current or current.spec.identity != own

    def publish(self) -> Json:
        """Only caches that all match the sources as they are now are pinned together."""
        plans, caches = {}, dict[str, tuple[Folder, Catalogue]]()
        for part in self.parts:
            folder, plan = Folder(part.settings.out), fresh_plan(part.pipeline, part.settings)
            if not plan or not (found := open_version(folder, plan.result, pin=True)):
                raise KilnError(
                    f"{folder.root} or its sources changed while the set was being made. Run "
                    "again: finished work is kept."
                )
            plans[part.name], caches[part.name] = (folder, plan), (folder, found)
        others = [found for name, (_, found) in caches.items() if name != LATENTS]
        texts = [found for found in others if found.spec.pipeline == "prompts"]
        copies = self.settings.copies()

        def is_whole(row: Row) -> bool:
            id = row.id.removesuffix(copy_suffix(row))
            has_features = FEATURES not in caches or caches[FEATURES][1].get(id)
            return bool(has_features) and all(caches[LATENTS][1].get(id + one) for one in copies)

        # With --on-error skip, one encoder may have refused what another took.
        pictures, captions = caches[LATENTS][1].rows(), texts[0].rows()
        if any(plan.bad for _, plan in plans.values()):
            pictures = filter(is_whole, pictures)
            captions = (row for row in captions if all(one.get(row.id) for one in texts))
        joined = self._join(plans, pictures, captions)
        skipped = [one for pair in plans.values() for one in skipped_inputs(*pair)]
        with self.folder.storage.lease(LOCK, None, lambda: None):
            restore_records(self.folder)
            self.earlier = manifest = publish_set(self.folder, caches, joined.rows, self._facts)
            record = {"version": manifest.version, "samples": len(manifest)}
            record["inputs"] = self._inputs([plan.inputs for _, plan in plans.values()])
            record["left_out"] = list(dict.fromkeys([*skipped, *joined.left_out()]))
            self.folder.write_record(_PREPARED, record, FORMAT)
        return record

    def _inputs(self, of_caches: list[str]) -> str:
        unused = {*self.settings.compute_fields, "max_removed"}
        own = self.settings.model_dump(mode="json", exclude=unused)
        return digest_json([own, of_caches])

    def _join(
        self,
        plans: dict[str, tuple[Folder, CachePlan]],
        pictures: Iterable[Row],
        captions: Iterable[Row],
    ) -> Joined:
        first, second = (plans[part.name] for part in self.parts[:2])
        joined = join(_listed(*first, pictures), _listed(*second, captions), self.settings)
        joined.require_usable(self.settings)
        if self.earlier:
            joined.removed = removed_from(self.earlier.rows(), joined.rows)
            limit = removal_limit(self.settings.max_removed, len(self.earlier))
            require_few_removed(self.folder, joined.removed, len(self.earlier), limit)
        joined.report(self.settings)
        return joined


def _listed(folder: Folder, plan: CachePlan, rows: Iterable[Row]) -> Iterator[Row]:
    """A cache keeps the rows of a skipped file, and a set must not pair those with newer ones."""
    if not (plan.skipped and plan.listing):
        return iter(rows)
    table, prompts = Table(folder, plan.listing.layers), plan.spec.pipeline == "prompts"

    def group(id: str) -> str:
        return variant_group(id) if prompts else copy_group(id)

    return (row for row in rows if row.id == DEFAULT_CAPTION or is_listed(table, group(row.id)))


def prepare(settings: PrepareSettings, *, rebuild: bool, dry_run: bool) -> Counts | None:
    """Only rank 0 has a result."""
    started = time.monotonic()
    with each_line_once():
        work = Preparation(settings, rebuild=rebuild)
        caches: dict[str, Counts] = {part.name: dict(_IDLE) for part in work.parts}
        result: Counts = {"removed": 0}
        if not (record := work.fresh()):
            plan = work.plan(dry_run=dry_run)
            result["removed"] = plan.joined.removed.total()
            if dry_run:
                caches = {p.name: forecast(p.pipeline, *plan.plans[p.name]) for p in work.parts}
                summary = summarise(planned_rows(*plan.plans[LATENTS]))
                result |= summary.figures | {"summary": summary}
                record = {"version": work.folder.current(), "samples": len(plan.joined.rows)}
                record["left_out"] = plan.joined.left_out()
            else:
                del plan
                caches = {part.name: _build(work, part) for part in work.parts}
                record = {} if rank() else work.publish()
        if rank():
            return None
        for warning in left_out_warnings(record["left_out"]):
            log.warning("%s", warning)
    return result | {
        "samples": record["samples"],
        "version": record["version"],
        "skipped": len(record["left_out"]),
        "encoded": sum(counts["encoded"] for counts in caches.values()),
        "caches": caches,
        "dry_run": dry_run,
        "seconds": round(time.monotonic() - started, 3),
    }


def _build(work: Preparation, part: Part) -> Counts:
    try:
        return update(part.pipeline, part.settings, rebuild=work.accepts_change(part)) or {}
    finally:  # so that only one model is in memory at a time
        gc.collect()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
