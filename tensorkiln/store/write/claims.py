"""Share a plan's units among any number of processes, through claims and nothing else.

A claim is a lease, so a dead rank's units are free again, and no rank ever waits in a
collective. A claim only saves work: building a unit twice is harmless.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import islice

from tensorkiln.core.progress import Advance, progress
from tensorkiln.core.ranks import rank, world_size
from tensorkiln.store.format.folder import WORK, Folder
from tensorkiln.store.format.rows import Row
from tensorkiln.store.format.shards import read_shard
from tensorkiln.store.format.versions import open_version
from tensorkiln.store.pipeline import Encoder, Pipeline
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.write.build import Builder, OpenShard
from tensorkiln.store.write.plan import CachePlan, Receipt, noted_units, pending_units, read_receipt

_POLL_SECONDS = 0.2
_SHARDS_ASKED = 20  # adopted ones record no type, however many there are


def build_units(
    pipeline: Pipeline,
    settings: CacheSettings,
    plan: CachePlan,
    chosen: Iterable[int] | None = None,
) -> None:
    """Return once the chosen units (default: all) are built, by this process or another."""
    folder = Folder(settings.out)

    def load_encoder(rows: Sequence[Row]) -> Encoder:
        dtype = _recorded_dtype(folder, plan) if settings.compute_dtype == "auto" else None
        settled = settings.model_copy(update={"compute_dtype": dtype}) if dtype else settings
        return pipeline.load_encoder(plan.spec.setup, settled, rows)

    build_with(folder, plan, load_encoder, pipeline.noun, chosen)


def _recorded_dtype(folder: Folder, plan: CachePlan) -> str | None:
    """Chosen anew, by a timing or on another device, it could differ from the other rows'."""
    base = open_version(folder, plan.base)
    names = islice(filter(None, base.files if base else plan.files), _SHARDS_ASKED)
    shards = filter(None, (read_shard(folder, name) for name in names))
    return next(filter(None, (shard.encoder.get("compute_dtype") for shard in shards)), None)


def build_with(
    folder: Folder,
    plan: CachePlan,
    load_encoder: Callable[[Sequence[Row]], Encoder],
    noun: str,
    chosen: Iterable[int] | None = None,
) -> None:
    waves = _waves(plan, set(pending_units(folder, plan)), chosen)
    units = [plan.units[number] for wave in waves for number in wave]
    if not units:
        return
    folder.storage.require_room(sum(unit.bytes for unit in units))
    builder = Builder(folder, plan, load_encoder)
    shown = progress("Building", sum(unit.rows for unit in units), noun)
    with nullcontext(lambda _: None) if rank() else shown as advance:
        for wave in waves:
            _build_wave(folder, plan, builder, wave, advance)


def _waves(plan: CachePlan, pending: set[int], chosen: Iterable[int] | None) -> list[list[int]]:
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
    folder: Folder, plan: CachePlan, builder: Builder, wave: list[int], advance: Advance
) -> None:
    # Its own share first, so that the next unit is predictable; then the others', from the end.
    own = wave[rank() :: world_size()]
    queue = deque([*own, *sorted(set(wave) - set(own), reverse=True)])
    ahead: tuple[int, Future[OpenShard]] | None = None
    writing: Future[Receipt] | None = None

    def finish_writing() -> None:
        if writing:
            writing.result()

    def drop_ahead() -> None:
        if ahead:
            ahead[1].add_done_callback(_drop)

    def write(shard: OpenShard, claim: ExitStack) -> Receipt:
        with claim:
            return builder.write(shard)

    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer, ExitStack() as leaving:
        leaving.callback(drop_ahead)
        for unit, claim in _claims(folder, plan, queue, advance, finish_writing):
            if ahead and ahead[0] == unit:
                shard = ahead[1].result()
            else:
                drop_ahead()
                shard = builder.gather(unit)
            builder.load(shard)
            ahead = (queue[0], reader.submit(builder.gather, queue[0])) if queue else None
            builder.encode(shard, advance)
            finish_writing()  # only now, so that a GPU has this shard queued meanwhile
            writing = writer.submit(write, shard, claim.pop_all())
        finish_writing()


def _drop(gathered: Future[OpenShard]) -> None:
    if not gathered.exception():
        gathered.result().drop()


def _claims(
    folder: Folder,
    plan: CachePlan,
    queue: deque[int],
    advance: Advance,
    on_idle: Callable[[], None],
) -> Iterator[tuple[int, ExitStack]]:
    """Claim each unit that is not built. One held by another is tried again until it is."""
    busy = 0
    while queue:
        unit = queue.popleft()
        with ExitStack() as claim:
            if not claim.enter_context(folder.storage.try_lease(f"{WORK}{unit}.claim")):
                queue.append(unit)
                busy += 1
            elif read_receipt(folder, plan, unit):
                advance(plan.units[unit].rows)
                _drop_built(folder, plan, queue, advance)  # where one is built, most are
            else:
                busy = 0
                yield unit, claim
                if rank() == 0 and world_size() > 1:
                    _drop_built(folder, plan, queue, advance)  # for the progress of all ranks
        if queue and busy >= len(queue):
            on_idle()
            time.sleep(_POLL_SECONDS)
            busy = 0


def _drop_built(folder: Folder, plan: CachePlan, queue: deque[int], advance: Advance) -> None:
    """This needs no claims, which in a bucket would be requests made one after another."""
    noted = noted_units(folder, plan).intersection(queue)
    built = {one.unit for one in folder.each(partial(read_receipt, folder, plan), noted) if one}
    advance(sum(plan.units[unit].rows for unit in built))
    left = [unit for unit in queue if unit not in built]
    queue.clear()
    queue.extend(left)
