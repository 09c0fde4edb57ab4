"""An update, as the command line runs it, alone or under torchrun."""

import errno
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from tensorkiln.core.errors import KilnError
from tensorkiln.core.progress import log
from tensorkiln.core.ranks import launch_id, rank
from tensorkiln.core.wording import listing
from tensorkiln.storage.interface import LeaseLostError
from tensorkiln.store.format.folder import LOCK, SCRATCH, WORK, Folder
from tensorkiln.store.format.index import index_is_current
from tensorkiln.store.format.versions import list_versions, open_version
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.write.claims import build_units
from tensorkiln.store.write.counts import Counts, forecast, outcome, skip_warnings
from tensorkiln.store.write.plan import (
    CachePlan,
    pending_units,
    planned_rows,
    read_plan,
    required_plan,
    sweep_scratch,
)
from tensorkiln.store.write.planner import DIGESTS, current_plan, inputs_digest, plan_cache
from tensorkiln.store.write.publish import is_published, publish
from tensorkiln.store.write.recovery import require_usable

_OUTSET = WORK + "outset.json"
_WAIT_FOR_RANK_0_SECONDS = 10
_POLL_SECONDS = 0.1


def update(
    pipeline: Pipeline, settings: CacheSettings, *, rebuild: bool = False, dry_run: bool = False
) -> Counts | None:
    """Bring the cache up to date, and say what that took. Only rank 0 has a result."""
    started, folder = time.monotonic(), Folder(settings.out, dry_run)
    if dry_run and rank():
        return None
    if plan := fresh_plan(pipeline, settings):
        result = forecast(pipeline, folder, plan)
    elif dry_run:
        if not folder.storage.list(""):
            folder.storage.require_room(0)
        plan = _plan(pipeline, settings, folder, rebuild=rebuild)
        result = forecast(pipeline, folder, plan)
    else:
        try:
            plan, result = _run(pipeline, settings, rebuild=rebuild)
        except LeaseLostError:
            log.warning(
                "Another writer took over %s while this one stalled. Going on.", folder.root
            )
            plan, result = _run(pipeline, settings, rebuild=rebuild)
    if rank():
        return None
    for warning in skip_warnings(folder, plan):
        log.warning("%s", warning)
    if dry_run and pipeline.summarise:
        summary = pipeline.summarise(planned_rows(folder, plan))
        result |= summary.figures | {"summary": summary}
    return result | {"dry_run": dry_run, "seconds": round(time.monotonic() - started, 3)}


def _run(pipeline: Pipeline, settings: CacheSettings, *, rebuild: bool) -> tuple[CachePlan, Counts]:
    folder, team = Folder(settings.out), launch_id(settings.model_dump(mode="json"))
    with ExitStack() as lease:
        # Plan. The first rank to arrive does it, and the others wait.
        try:
            lease.enter_context(writing(folder, team, lambda: _begin(pipeline, settings, rebuild)))
        except OSError as error:
            read_only = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
            if not (read_only and (idle := _idle_plan(pipeline, settings))):
                raise
            return idle, forecast(pipeline, folder, idle)
        plan, outset = required_plan(folder), folder.record(_OUTSET)
        # Build and check each unit.
        build_units(pipeline, settings, plan)
        # Publish.
        _publish_once(folder, plan)
        return plan, outset["forecast"] | outcome(pipeline, folder, plan, outset["pending"])


def planned(
    pipeline: Pipeline, settings: CacheSettings, folder: Folder, *, rebuild: bool
) -> CachePlan:
    """The first step alone, whose plan `update` then finds. All ranks may call it."""
    if plan := fresh_plan(pipeline, settings):
        return plan
    if folder.dry:
        return _plan(pipeline, settings, folder, rebuild=rebuild)
    team = launch_id(settings.model_dump(mode="json"))
    with writing(folder, team, lambda: _begin(pipeline, settings, rebuild)):
        return required_plan(folder)


def writing(
    folder: Folder, team: str | None = None, first: Callable[[], object] = lambda: None
) -> AbstractContextManager[None]:
    """The writers' lease: held alone, or shared by a team, whose first member runs `first`."""
    require_usable(folder)
    return folder.storage.lease(LOCK, team, first)


def fresh_plan(pipeline: Pipeline, settings: CacheSettings) -> CachePlan | None:
    """The published plan, if there is nothing to do. It needs no lease and no write access."""
    folder = Folder(settings.out)
    require_usable(folder)
    plan = current_plan(folder, inputs_digest(pipeline, settings))
    return plan if plan and is_published(folder, plan) else None


def _plan(
    pipeline: Pipeline, settings: CacheSettings, folder: Folder, *, rebuild: bool
) -> CachePlan:
    plan = plan_cache(pipeline, settings, rebuild=rebuild, folder=folder)
    current = open_version(Folder(settings.out), plan.published) if not plan.result else None
    if lost := [name for name in plan.damaged if current and name in current.files]:
        log.warning("%s", listing("These shards are damaged or gone:", lost))
    return plan


def _begin(pipeline: Pipeline, settings: CacheSettings, rebuild: bool) -> None:
    """Plan, and note what is to do: other ranks may finish units before rank 0 first looks."""
    folder = Folder(settings.out)
    try:
        plan = _plan(pipeline, settings, folder, rebuild=rebuild)
    except KilnError:
        if (earlier := read_plan(folder)) or list_versions(folder) or folder.shards():
            sweep_scratch(folder, earlier)
        else:  # a refused first run leaves nothing
            folder.delete([DIGESTS, *folder.names_in(SCRATCH)])
        raise
    outset = {"forecast": forecast(pipeline, folder, plan), "pending": pending_units(folder, plan)}
    folder.write_record(_OUTSET, outset)


def _idle_plan(pipeline: Pipeline, settings: CacheSettings) -> CachePlan | None:
    """For a read-only cache, where a new plan cannot be stored: one that would change nothing."""
    folder = Folder(settings.out)
    if not folder.current():
        return None
    plan = plan_cache(pipeline, settings, rebuild=True, dry_run=True)
    skips_more = len(plan.skipped) + len(plan.bad) > (plan.max_skipped or 0)
    if any(plan.changes.values()) or pending_units(folder, plan) or skips_more:
        return None
    return plan if index_is_current(folder, plan.published, wanted=plan.index) else None


def _publish_once(folder: Folder, plan: CachePlan) -> None:
    """Rank 0 publishes. torchrun does not notice that its node is lost, so then another does."""
    own_turn = time.monotonic() + (_WAIT_FOR_RANK_0_SECONDS if rank() else 0)
    while not (rank() and is_published(folder, plan)):
        if time.monotonic() >= own_turn:
            with folder.storage.try_lease(WORK + "publish.claim") as held:
                if held:
                    publish(folder, plan)
                    return
        time.sleep(_POLL_SECONDS)
