"""Share a plan's units among any number of processes, through claims and nothing else.

A claim is a lock on a file, so a dead rank's units are free again at once, and no rank ever waits
in a collective. A claim only saves work: building a unit twice is harmless.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial

import pyarrow as pa

from tensorkiln.core.atomic import require_space
from tensorkiln.core.locks import opened_lock, try_lock
from tensorkiln.core.progress import Advance, progress
from tensorkiln.core.ranks import rank, world_size
from tensorkiln.store.build import Builder, Draft
from tensorkiln.store.folder import Folder
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.plan import Plan, Receipt, pending_units, read_receipt
from tensorkiln.store.settings import CacheSettings

_POLL_SECONDS = 0.2


def build_units(
    pipeline: Pipeline, settings: CacheSettings, plan: Plan, chosen: Iterable[int] | None = None
) -> None:
    """Return once the chosen units (default: all) are built, by this process or another."""
    folder = Folder(settings.out)
    waves = _waves(plan, set(pending_units(folder, plan)), chosen)
    units = [plan.units[number] for wave in waves for number in wave]
    if not units:
        return
    pa.default_memory_pool().release_unused()  # what planning used is needed for the model
    require_space(folder.root, sum(unit.bytes for unit in units))
    folder.staging.mkdir(parents=True, exist_ok=True)
    builder = Builder(folder, plan, partial(pipeline.load_encoder, plan.job, settings))
    shown = progress("Building", sum(unit.rows for unit in units), pipeline.noun)
    with nullcontext(lambda _: None) if rank() else shown as advance:
        for wave in waves:
            _build_wave(folder, plan, builder, wave, advance)


def _waves(plan: Plan, pending: set[int], chosen: Iterable[int] | None) -> list[list[int]]:
    """The units to build, with those that they copy from in earlier waves."""
    needed = pending if chosen is None else pending & set(chosen)
    for number in sorted(pending, reverse=True):
        if number in needed:
            needed |= pending & set(plan.units[number].after)
    depth: dict[int, int] = {}
    for number in sorted(needed):
        earlier = (depth[other] for other in plan.units[number].after if other in depth)
        depth[number] = max(earlier, default=-1) + 1
    levels = sorted(set(depth.values()))
    return [[number for number in depth if depth[number] == level] for level in levels]


def _build_wave(
    folder: Folder, plan: Plan, builder: Builder, wave: list[int], advance: Advance
) -> None:
    # Its own share first, so that the next unit is predictable; then the others', from the end.
    own = wave[rank() :: world_size()]
    queue = deque([*own, *sorted(set(wave) - set(own), reverse=True)])
    ahead: tuple[int, Future[Draft]] | None = None
    writing: Future[Receipt] | None = None

    def finish_writing() -> None:
        if writing:
            writing.result()

    def write(draft: Draft, claim: ExitStack) -> Receipt:
        with claim:
            return builder.write(draft)

    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        for unit, claim in _claims(folder, plan, queue, advance, finish_writing):
            draft = ahead[1].result() if ahead and ahead[0] == unit else builder.gather(unit)
            builder.load(draft)
            ahead = (queue[0], reader.submit(builder.gather, queue[0])) if queue else None
            builder.encode(draft, advance)
            finish_writing()
            writing = writer.submit(write, draft, claim.pop_all())
        finish_writing()


def _claims(
    folder: Folder, plan: Plan, queue: deque[int], advance: Advance, on_idle: Callable[[], None]
) -> Iterator[tuple[int, ExitStack]]:
    """Claim each unit that is not built. One held by another is tried again until it is."""
    busy = 0
    while queue:
        unit = queue.popleft()
        with ExitStack() as claim:
            if not try_lock(claim.enter_context(opened_lock(folder.work / f"{unit}.claim"))):
                queue.append(unit)
                busy += 1
            elif read_receipt(folder, plan, unit):
                advance(plan.units[unit].rows)
            else:
                busy = 0
                yield unit, claim
                if rank() == 0 and world_size() > 1:
                    _count_others_units(folder, plan, queue, advance)
        if queue and busy >= len(queue):
            on_idle()
            time.sleep(_POLL_SECONDS)
            busy = 0


def _count_others_units(folder: Folder, plan: Plan, queue: deque[int], advance: Advance) -> None:
    """Drop them from the queue now, so that the progress shown is that of all ranks."""
    noted = {int(path.stem.partition("-")[2]) for path in folder.work.glob(f"{plan.id}-*.json")}
    for _ in range(len(queue)):
        unit = queue.popleft()
        if unit in noted and read_receipt(folder, plan, unit):
            advance(plan.units[unit].rows)
        else:
            queue.append(unit)
