"""Adopt: take over an `index.json` and bare shards where they lie, without encoding them again.

A shard that passes gets a record of what our own shards say in their headers. What fails is simply
not recorded, so the plan queues it like any missing row.
"""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from tensorkiln.core.checks import Check
from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files.headers import DTYPE_OF_CODE, Header
from tensorkiln.core.fingerprint import TICK_SECONDS
from tensorkiln.core.progress import progress
from tensorkiln.core.sorting import Sorter
from tensorkiln.core.wording import listing, some
from tensorkiln.store.format.folder import INDEX, LOCK, Folder
from tensorkiln.store.format.rows import Row, Spec
from tensorkiln.store.format.shards import (
    SHARD_NAME,
    adoption_record,
    describe_rows,
    read_header,
    read_shard,
)
from tensorkiln.store.format.tensors import from_bytes, is_finite
from tensorkiln.store.pipeline import BadInput, Encoder, Inputs, Pipeline
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.write import inventory
from tensorkiln.store.write.listing import Listing, ListingUpdate
from tensorkiln.store.write.plan import pending_units, read_plan
from tensorkiln.store.write.planner import inputs_digest, inspect, make_plan
from tensorkiln.store.write.publish import publish
from tensorkiln.store.write.recovery import names_others

if TYPE_CHECKING:
    from torch import Tensor

SAMPLED_ROWS = 3
# A pass in bfloat16, as the old tensors had, is up to 5% from one in float32 in a single token.
_LIMIT_AGAINST_FLOAT32 = 0.075
_LIMIT_AGAINST_HALF = 2 * _LIMIT_AGAINST_FLOAT32


@dataclass
class Adoption:
    rows: int = 0
    adopted: int = 0
    shards: int = 0
    failed: dict[str, str] = field(default_factory=dict)
    """Id -> why its old tensor is not used."""
    dropped: int = 0
    queued: int = 0
    """The failed ids, and those that the old cache never had."""
    sampled: int = 0
    worst_error: float | None = None
    """Among the samples of the adopted shards."""
    version: str | None = None
    """None until the queue is encoded."""


def adopt(pipeline: Pipeline, settings: CacheSettings, *, dry_run: bool = False) -> Adoption:
    """A dry run checks the lengths alone, and loads no weights."""
    folder = Folder(settings.out, dry_run)
    _foreign_index(folder)
    with nullcontext() if dry_run else folder.storage.lease(LOCK):
        index, digest = _foreign_index(folder), inputs_digest(pipeline, settings)
        earlier, done = read_plan(folder), Adoption()
        inputs = inspect(folder, pipeline, settings, earlier.spec.setup if earlier else {})
        spec = Spec(pipeline.name, inputs.identity, inputs.setup, inputs.tensors)
        if len(spec.tensors) > 1:
            raise InputError("Such a cache has one tensor for each id, and this one needs more.")
        listed = _listed(folder, inputs, index, settings, done)
        folder.delete([inventory.RECORD])  # it would repeat records that are about to change
        stored = inventory.Inventory(folder, rows=False)
        present, load_encoder = stored.sizes, None
        first_unit = max([*stored.units(), *(earlier.units if earlier else ()), -1]) + 1
        for unit, (name, rows) in enumerate(_by_shard(listed, inputs, index), start=first_unit):
            if SHARD_NAME.fullmatch(name):  # ours, from before `.kiln` was lost
                done.adopted += len(rows) * (name in present)
                continue
            header = read_header(folder, name) if name in present else None
            if header and header.file_bytes != present[name]:
                header = None
            passed = _well_shaped(name, header, rows, spec, done)
            if header and passed and not dry_run:
                trial = sorted(passed[:SAMPLED_ROWS], key=lambda row: row.length)
                load_encoder = load_encoder or cache(
                    partial(pipeline.load_encoder, spec.setup, settings, trial)
                )
                passed = _take_over(folder, unit, header, passed, spec, load_encoder, done)
            if name in present and not passed:
                folder.delete([adoption_record(name)])
            done.adopted += len(passed)
            done.shards += bool(passed)

        if not done.adopted:
            problems = [f"{id!r}: {why}" for id, why in done.failed.items()]
            raise KilnError(
                listing(f"Nothing in {folder.root} fits this model and recipe:", problems)
                + "\nGive the model, prompts and recipe that made it. The cache is unchanged."
            )
        done.queued = done.rows - done.adopted
        if not dry_run:
            plan = make_plan(folder, settings, spec, inputs, digest, None, None)
            # The old index stays until then: no index is published with an id missing.
            if not pending_units(folder, plan):
                done.version = publish(folder, plan).version
    return done


def _foreign_index(folder: Folder) -> dict[str, str]:
    index = folder.read_index()
    if folder.head() or (index and not names_others(index)):
        raise InputError(f"{folder.root} is tensorkiln's already. Run `tensorkiln embed` on it.")
    if not index:
        path = folder.root / INDEX
        raise InputError(f"{path} is not there, or maps no ids to files. Check the path.")
    return index


def _listed(
    folder: Folder, inputs: Inputs, index: dict[str, str], settings: CacheSettings, done: Adoption
) -> Sorter[Row]:
    """The sources' rows that the index has, each with the file that it is said to be in."""
    rows, unknown = Sorter[Row](attrgetter("file")), set(index)

    def found(row: Row) -> None:
        if row.id in index:
            unknown.remove(row.id)
            rows.add(row._replace(file=index[row.id]), len(row.source))

    update = ListingUpdate(Folder(folder.root, dry=True), inputs.sources, Listing(""))
    done.rows, done.dropped = update.finish(found, lambda *_: None, forget=True).rows, len(unknown)
    inputs.sources.conclude(done.rows)
    if unknown and not settings.prune:
        raise InputError(
            f"{settings.out} has {len(unknown):,} ids that the sources do not: "
            f"{some(sorted(unknown))}. A tensor cannot be checked without its source. Add their "
            "files, or use --prune to leave them out."
        )
    return rows


def _by_shard(
    listed: Sorter[Row], inputs: Inputs, index: dict[str, str]
) -> Iterator[tuple[str, list[Row]]]:
    pairs = zip(listed, list(inputs.measure(listed)), strict=True)
    rows = (
        Row(*row[:3], *one, file=row.file) for row, one in pairs if not isinstance(one, BadInput)
    )
    with progress("Checking", len(set(index.values())), "shards") as advance:
        for name, own in groupby(rows, attrgetter("file")):
            yield name, list(own)
            advance(1)


def _well_shaped(
    name: str, header: Header | None, rows: list[Row], spec: Spec, done: Adoption
) -> list[Row]:
    [kind] = spec.tensors
    dtype = "int8" if kind.int8 else kind.dtype
    for row in rows:
        tensor, shape = header.tensors.get(row.id) if header else None, kind.shape_of(row)
        if tensor is None:
            done.failed[row.id] = f"{name} " + ("lacks it" if header else "is missing or cut short")
        elif kind.int8 or DTYPE_OF_CODE.get(tensor["dtype"]) != dtype:
            done.failed[row.id] = f"it is {tensor['dtype']}, and --store-dtype is {dtype}"
        elif tensor["shape"] != shape:
            done.failed[row.id] = f"its shape is {tensor['shape']}, and should be {shape}"
    return [row for row in rows if row.id not in done.failed]


def _take_over(
    folder: Folder,
    unit: int,
    header: Header,
    rows: list[Row],
    spec: Spec,
    encoder: Callable[[], Encoder],
    done: Adoption,
) -> list[Row]:
    """Read these rows, sample them and record their shard. Returns those that passed."""
    name, [kind] = rows[0].file, spec.tensors
    earlier, before = read_shard(folder, name), folder.storage.stat(name)
    # A foreign header says nothing of the values, so the stamp has to.
    stamp = before and before.stamp
    if (
        earlier
        and (earlier.spec.identity, [row[:6] for row in earlier.rows])
        == (spec.identity, [row[:6] for row in rows])
        and folder.record(adoption_record(name))["stamp"] == stamp
    ):
        return rows  # checked by a run that was stopped

    time.sleep(TICK_SECONDS)  # so that a write from here on changes the stamp
    file = folder.storage.open(name)
    described: dict[str, Any] = {}
    changed = KilnError(f"{folder.root / name} changed while it was being read. Run again.")
    sample: list[tuple[Row, Tensor]] = []
    for row in random.Random(name).sample(rows, len(rows)):
        shape = kind.shape_of(row)
        data = file.read(header.offset(row.id), kind.stored_bytes(shape))
        if len(data) < kind.stored_bytes(shape):
            raise changed
        if not is_finite(tensor := from_bytes(data, kind, shape)):
            done.failed[row.id] = "it holds a NaN or an infinity"
            continue
        described |= describe_rows([(row, [data])])
        if row.length and len(sample) < SAMPLED_ROWS:
            sample.append((row, tensor))
    if folder.storage.stat(name) != before:
        raise changed
    rows = [row for row in rows if row.id in described]
    check = _worst_agreement(encoder(), sample) if sample else None
    done.sampled += len(sample)
    if check and not check.passed:
        why = f"in {name}, {check.offenders[0]!r} is {check.figure:.0%} from the model's tensor"
        done.failed |= dict.fromkeys(described, why)
        return []
    if check:
        done.worst_error = max(done.worst_error or 0.0, check.figure or 0.0)
    record = {"unit": unit, "header": header.digest, "stamp": stamp, **vars(spec), "encoder": {}}
    record |= {
        "check": check and asdict(check),
        "rows": {row.id: described[row.id] for row in rows},
    }
    folder.write_record(adoption_record(name), record)
    return rows


def _worst_agreement(encoder: Encoder, sample: list[tuple[Row, Tensor]]) -> Check:
    import torch

    from tensorkiln.compute.agreement import Expected, agreement

    exact = encoder.record.get("compute_dtype") == "float32"
    limit = _LIMIT_AGAINST_FLOAT32 if exact else _LIMIT_AGAINST_HALF
    fresh: Any = encoder.encode(encoder.prepare([row for row, _ in sample]), lambda _: None)
    checks = [
        agreement(
            row.id, old, Expected(torch.empty(0) if isinstance(new, BadInput) else new, limit)
        )
        for (row, old), new in zip(sample, fresh, strict=True)
    ]
    return max(checks, key=lambda check: check.figure or 0.0)
