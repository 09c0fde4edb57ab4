"""Adopt: take over an `index.json` and bare shards where they lie, without encoding them again.

A shard that passes gets a record of what our own shards say in their headers. What fails is simply
not recorded, so the plan queues it like any missing row.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.core.atomic import remove
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.fingerprint import require_unchanged, stamp, stamp_before_reading
from tensorkiln.core.headers import DTYPE_OF_CODE, Header, read_header
from tensorkiln.core.locks import holding
from tensorkiln.core.progress import progress
from tensorkiln.core.records import Json
from tensorkiln.core.wording import listing, some
from tensorkiln.store.folder import Folder
from tensorkiln.store.inventory import take_inventory, unused_unit
from tensorkiln.store.pipeline import Encoder, Pipeline, Survey
from tensorkiln.store.plan import pending_units, read_plan
from tensorkiln.store.planner import inputs_digest, make_plan, take_survey
from tensorkiln.store.publish import publish
from tensorkiln.store.rows import TEXT, Layout, Refusal, Row, numbers, values
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.shards import (
    SHARD_NAME,
    as_tensor,
    describe_row,
    is_finite,
    read_bytes,
    read_shard,
)
from tensorkiln.store.units import members

if TYPE_CHECKING:
    from torch import Tensor

SAMPLED_ROWS = 3
# A pass in bfloat16, as the old tensors had, is up to 5% from one in float32 in a single token.
_LIMIT_AGAINST_FLOAT32 = 0.075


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
    folder = Folder(settings.out)
    _foreign_index(folder)
    with ExitStack() as lock:
        if not dry_run:
            lock.enter_context(holding(folder.kiln / "lock"))
        index, inputs = _foreign_index(folder), inputs_digest(pipeline, settings)
        earlier = read_plan(folder, verify=True)
        survey = take_survey(pipeline, settings, earlier.job if earlier else {}, dry_run=dry_run)
        done = Adoption(len(survey.rows), dropped=_dropped(index, survey, settings))
        if not dry_run:
            remove(folder.inventory)  # it would repeat records that are about to change
        unit = unused_unit(folder, take_inventory(folder, save=False), earlier)
        present, load_encoder = folder.shard_sizes(), None
        for number, (name, rows) in enumerate(_by_shard(index, survey), start=unit):
            if SHARD_NAME.fullmatch(name):  # ours, from before `.kiln` was lost
                done.adopted += len(rows) * (name in present)
                continue
            header = read_header(folder.root / name) if name in present else None
            if header and header.file_bytes != present[name]:
                header = None
            passed = _well_shaped(name, header, rows, survey.layout, done)
            if header and passed and not dry_run:
                trial = sorted(passed[:SAMPLED_ROWS], key=lambda row: row.length)
                load_encoder = load_encoder or cache(
                    partial(pipeline.load_encoder, survey.job, settings, trial)
                )
                about = _about(pipeline, survey) | {"unit": number}
                passed = _take_over(folder, name, header, passed, about, load_encoder, done)
            if name in present and not (passed or dry_run):
                remove(folder.adopted / f"{name}.json")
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
            plan = make_plan(pipeline, settings, survey, inputs, None, None, dry_run=False)
            # The old index stays until then: no index is published with an id missing.
            if not pending_units(folder, plan):
                done.version = publish(folder, plan).version
    return done


def _foreign_index(folder: Folder) -> dict[str, str]:
    index = folder.read_index()
    if folder.record("head") or (index and all(map(SHARD_NAME.fullmatch, set(index.values())))):
        raise InputError(f"{folder.root} is tensorkiln's already. Run `tensorkiln embed` on it.")
    if not index:
        raise InputError(f"{folder.index} is not there, or maps no ids to files. Check the path.")
    return index


def _dropped(index: dict[str, str], survey: Survey, settings: CacheSettings) -> int:
    unknown = sorted(index.keys() - set(values(survey.rows["id"])))
    if unknown and not settings.prune:
        raise InputError(
            f"{settings.out} has {len(unknown):,} ids that the sources do not: {some(unknown)}. "
            "A tensor cannot be checked without its source. Add their files, or use --prune to "
            "leave them out."
        )
    return len(unknown)


def _by_shard(index: dict[str, str], survey: Survey) -> Iterator[tuple[str, list[Row]]]:
    """Each file that the index names, with the wanted rows that it is said to hold."""
    listed = survey.rows.filter(pc.is_in(survey.rows["id"], pa.array(list(index), TEXT)))
    files = pa.array((index[id] for id in values(listed["id"])), TEXT).dictionary_encode()
    listed, measures = listed.combine_chunks(), survey.measure(listed)
    with progress("Checking", len(files.dictionary), "shards") as advance:
        for number, own in members(numbers(files.indices)).items():
            rows = [
                Row(row["id"], row["key"], row["source"], *measure)
                for row, at in zip(listed.take(own).to_pylist(), own.tolist(), strict=True)
                if not isinstance(measure := measures[at], Refusal)
            ]
            yield files.dictionary[number].as_py(), rows
            advance(1)


def _about(pipeline: Pipeline, survey: Survey) -> Json:
    return {
        "pipeline": pipeline.name,
        "identity": survey.identity,
        "job": survey.job,
        "layout": asdict(survey.layout),
        "encoder": {},
    }


def _well_shaped(
    name: str, header: Header | None, rows: list[Row], layout: Layout, done: Adoption
) -> list[Row]:
    for row in rows:
        tensor, shape = header.tensors.get(row.id) if header else None, layout.shape(row.length)
        if tensor is None:
            done.failed[row.id] = f"{name} " + ("lacks it" if header else "is missing or cut short")
        elif DTYPE_OF_CODE.get(tensor["dtype"]) != layout.dtype:
            done.failed[row.id] = f"it is {tensor['dtype']}, and --store-dtype is {layout.dtype}"
        elif tuple(tensor["shape"]) != shape:
            done.failed[row.id] = f"its shape is {tensor['shape']}, and should be {list(shape)}"
    return [row for row in rows if row.id not in done.failed]


def _take_over(
    folder: Folder,
    name: str,
    header: Header,
    rows: list[Row],
    about: Json,
    encoder: Callable[[], Encoder],
    done: Adoption,
) -> list[Row]:
    """Read these rows, sample them and record the shard. Returns those that passed."""
    path, layout = folder.root / name, Layout(**about["layout"])
    earlier = read_shard(path)
    # A foreign header says nothing of the values, so the stamp has to.
    now = {"identity": about["identity"], "stamp": stamp(path)}
    if (
        earlier
        and now.items() <= earlier.about.items()
        and [row for row, _ in earlier.rows] == rows
    ):
        return rows  # checked by a run that was stopped

    before, described = stamp_before_reading(path), {}
    sample: list[tuple[Row, Tensor]] = []
    with path.open("rb", buffering=0) as file:
        for row in random.Random(name).sample(rows, len(rows)):
            count = row.length * layout.token_bytes
            data = read_bytes(file.fileno(), header.offset(row.id), count)
            if data is None:
                raise KilnError(f"{path} changed while it was being read. Run again.")
            tensor = as_tensor(data, layout.dtype, layout.shape(row.length))
            if not is_finite(tensor):
                done.failed[row.id] = "it holds a NaN or an infinity"
                continue
            described[row.id] = describe_row(row, data)
            if row.length and len(sample) < SAMPLED_ROWS:
                sample.append((row, tensor))
    require_unchanged(path, before)
    rows = [row for row in rows if row.id in described]
    check = _worst_agreement(encoder(), sample) if sample else None
    done.sampled += len(sample)
    if check and not check.passed:
        why = f"in {name}, {check.offenders[0]!r} is {check.figure:.0%} from the model's tensor"
        done.failed |= dict.fromkeys(described, why)
        return []
    if check:
        done.worst_error = max(done.worst_error or 0.0, check.figure or 0.0)
    record = {
        "header": header.digest,
        "stamp": before,
        **about,
        "check": asdict(check) if check else None,
    }
    folder.write_record(
        f"adopted/{name}", record | {"rows": {row.id: described[row.id] for row in rows}}
    )
    return rows


def _worst_agreement(encoder: Encoder, sample: list[tuple[Row, Tensor]]) -> Check:
    import torch

    from tensorkiln.compute.agreement import agreement, limit_for

    exact = encoder.record.get("compute_dtype") == "float32"
    limit = _LIMIT_AGAINST_FLOAT32 if exact else limit_for(torch.bfloat16, torch.bfloat16)
    fresh = encoder.encode(encoder.prepare([row for row, _ in sample]), lambda _: None)
    checks = [
        agreement(row.id, old, torch.empty(0) if isinstance(new, Refusal) else new, limit)
        for (row, old), new in zip(sample, fresh, strict=True)
    ]
    return max(checks, key=lambda check: check.figure or 0.0)
