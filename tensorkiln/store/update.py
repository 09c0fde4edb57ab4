"""The four steps in one call, as the command line runs them, alone or under torchrun."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from tensorkiln.core.atomic import remove
from tensorkiln.core.locks import holding_as_team, opened_lock, try_lock
from tensorkiln.core.progress import log
from tensorkiln.core.ranks import launch_id, rank
from tensorkiln.core.wording import listing
from tensorkiln.store.claims import build_units
from tensorkiln.store.counts import forecast, outcome
from tensorkiln.store.folder import Folder
from tensorkiln.store.inventory import unsound_files
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.plan import (
    Plan,
    pending_units,
    required_plan,
)
from tensorkiln.store.planner import current_plan, inputs_digest, plan_cache
from tensorkiln.store.publish import is_published, publish, skipped_rows
from tensorkiln.store.recovery import require_ours
from tensorkiln.store.settings import CacheSettings

_WAIT_FOR_RANK_0_SECONDS = 10
_POLL_SECONDS = 0.1


def writing(
    folder: Folder, team: str | None = None, first: Callable[[], object] = lambda: None
) -> AbstractContextManager[None]:
    """The cache's lock: held alone, or shared by a team, whose first member runs `first`."""
    require_ours(folder)

    def tidy_then_first() -> None:
        remove(folder.staging)
        first()

    return holding_as_team(folder.kiln / "lock", team, tidy_then_first)


def fresh_plan(pipeline: Pipeline, settings: CacheSettings) -> Plan | None:
    """The published plan, if there is nothing to do. It needs no lock and no write access."""
    folder = Folder(settings.out)
    require_ours(folder)
    plan = current_plan(folder, inputs_digest(pipeline, settings))
    return plan if plan and is_published(folder, plan) else None


def update(
    pipeline: Pipeline, settings: CacheSettings, *, rebuild: bool = False, dry_run: bool = False
) -> dict[str, Any] | None:
    """Bring the cache up to date, and say what that took. Only rank 0 has a result."""
    started, folder = time.monotonic(), Folder(settings.out)
    if dry_run and rank():
        return None
    if not rank() and (lost := unsound_files(folder, folder.record("head").get("files", {}))):
        log.warning(listing("These shards are damaged or gone:", sorted(lost)))
    if plan := fresh_plan(pipeline, settings):
        result = forecast(pipeline, folder, plan)
    elif dry_run:
        plan = plan_cache(pipeline, settings, rebuild=rebuild, dry_run=True)
        result = forecast(pipeline, folder, plan)
    else:
        team = launch_id(settings.model_dump(mode="json"))
        with writing(folder, team, lambda: _begin(pipeline, settings, rebuild=rebuild)):
            plan, outset = required_plan(folder), folder.record("work/outset")
            build_units(pipeline, settings, plan)
            _publish_once(folder, plan)
            if rank() == 0:
                result = outset["forecast"] | outcome(pipeline, folder, plan, outset["pending"])
    if rank():
        return None
    if skipped := skipped_rows(folder, plan):
        log.warning(listing(f"{len(skipped):,} of the inputs are left out:", skipped))
    return result | {"dry_run": dry_run, "seconds": round(time.monotonic() - started, 3)}


def _begin(pipeline: Pipeline, settings: CacheSettings, *, rebuild: bool) -> None:
    """Plan, and note what is to do: other ranks may finish units before rank 0 first looks."""
    folder, plan = Folder(settings.out), plan_cache(pipeline, settings, rebuild=rebuild)
    outset = {"forecast": forecast(pipeline, folder, plan), "pending": pending_units(folder, plan)}
    folder.write_record("work/outset", outset)


def _publish_once(folder: Folder, plan: Plan) -> None:
    """Rank 0 publishes. torchrun does not notice that its node is lost, so then another does."""
    own_turn = time.monotonic() + (_WAIT_FOR_RANK_0_SECONDS if rank() else 0)
    with opened_lock(folder.work / "publish.claim") as claim:
        while time.monotonic() < own_turn or not try_lock(claim):
            if rank() and is_published(folder, plan):
                return
            time.sleep(_POLL_SECONDS)
        publish(folder, plan)
