"""Build and check one unit: copy each row whose key is stored, and encode the rest."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.core.atomic import commit, temporary_path
from tensorkiln.core.checks import Check, require_passed
from tensorkiln.core.progress import Advance, log
from tensorkiln.core.wording import some
from tensorkiln.store.folder import Folder
from tensorkiln.store.inventory import clear_mark, mark_damaged
from tensorkiln.store.pipeline import Encoder
from tensorkiln.store.plan import Plan, Receipt, read_receipt, write_receipt
from tensorkiln.store.rows import Refusal, Row, numbers
from tensorkiln.store.shards import (
    Place,
    as_tensor,
    is_finite,
    read_checked,
    read_shard,
    write_shard,
)
from tensorkiln.store.units import members

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLING_SHARE_OF_TIME = 0.03
_TRIAL_ROWS = 4


@dataclass
class Draft:
    """A unit on its way to becoming a shard."""

    unit: int
    rows: list[Row]
    tensors: dict[str, Tensor | Refusal]
    """By key."""
    absent: list[Row]
    """One row for each key that has to be encoded."""
    prepared: Any = None
    check: Check | None = None
    seconds: float = 0.0
    record: dict[str, Any] = field(default_factory=dict)


class Builder:
    """`gather` and `write` may run in threads beside `encode`. The model loads on first need."""

    def __init__(
        self, folder: Folder, plan: Plan, load_encoder: Callable[[Sequence[Row]], Encoder]
    ) -> None:
        self._folder, self._plan, self._load_encoder = folder, plan, load_encoder
        self._members = members(numbers(plan.rows["unit"]))
        self._encoder: Encoder | None = None
        self._encoding_seconds = self._sampling_seconds = 0.0
        self._places_in = lru_cache(maxsize=256)(self._read_places)

    def gather(self, unit: int) -> Draft:
        """Copy what is stored, and get the rest ready for the model."""
        records = self._plan.rows.take(self._members[unit]).to_pylist()
        draft = Draft(unit, [_row(record) for record in records], {}, [])
        absent: dict[str, Row] = {}
        for row, record in zip(draft.rows, records, strict=True):
            if row.key in draft.tensors:
                continue
            if (tensor := self._copy(row, self._place(record))) is None:
                absent.setdefault(row.key, row)
            else:
                draft.tensors[row.key] = tensor
        draft.absent = [row for key, row in absent.items() if key not in draft.tensors]
        if draft.absent and self._encoder:
            draft.prepared = self._encoder.prepare(draft.absent)
        return draft

    def load(self, draft: Draft) -> None:
        if draft.absent and self._encoder is None:
            self._encoder = self._load_encoder(self._trial_rows(draft))

    def encode(self, draft: Draft, advance: Advance) -> None:
        advance(len(draft.rows) - len(draft.absent))
        if not draft.absent or self._encoder is None:
            return
        started = time.monotonic()
        prepared = draft.prepared or self._encoder.prepare(draft.absent)
        results = list(zip(draft.absent, self._encoder.encode(prepared, advance), strict=True))
        draft.tensors.update((row.key, result) for row, result in results)
        draft.record, draft.seconds = self._encoder.record, time.monotonic() - started
        self._encoding_seconds += draft.seconds

        made = [(row, result) for row, result in results if not isinstance(result, Refusal)]
        if made and self._sampling_seconds <= _SAMPLING_SHARE_OF_TIME * self._encoding_seconds:
            started = time.monotonic()
            draft.check = self._encoder.check(*random.Random(draft.unit).choice(made))
            self._sampling_seconds += time.monotonic() - started

    def write(self, draft: Draft) -> Receipt:
        """Check the unit, and only then give it its name."""
        folder, plan = self._folder, self._plan
        results = [(row, draft.tensors[row.key]) for row in draft.rows]
        rows = [(row, result) for row, result in results if not isinstance(result, Refusal)]
        refused = {row.id: result.reason for row, result in results if isinstance(result, Refusal)}
        checks = [*self._checks(rows), *filter(None, [draft.check])]
        require_passed(f"Unit {draft.unit} of {folder.root} was not stored:", checks)
        check = asdict(draft.check) if draft.check else None
        about = {
            "pipeline": plan.pipeline,
            "identity": plan.identity,
            "job": plan.job,
            "layout": asdict(plan.layout),
            "encoder": draft.record,
            "check": check,
        }
        encoded = [row for row in draft.absent if row.id not in refused]
        temporary = temporary_path(folder.staging)
        try:
            name = write_shard(temporary, draft.unit, rows, about) if rows else None
            receipt = Receipt(
                plan=plan.id,
                unit=draft.unit,
                file=name,
                file_bytes=temporary.stat().st_size if name else 0,
                encoded=len(encoded),
                copied=len(rows) - len(encoded),
                tokens=sum(row.length for row in encoded),
                seconds=draft.seconds,
                encoder_loaded_at=self._encoder.loaded_at if self._encoder else None,
                finished_at=time.time(),
                encoder=draft.record,
                check=check,
                refused=refused,
            )
            # The receipt counts only once its file exists, so the rename commits both.
            write_receipt(folder, receipt)
            if name:
                commit(temporary, folder.root / name)
                clear_mark(folder, name)  # a damaged shard may come back under its own name
        finally:
            temporary.unlink(missing_ok=True)
        return receipt

    def _checks(self, rows: list[tuple[Row, Tensor]]) -> list[Check]:
        layout = self._plan.layout
        misshapen = [
            row.id
            for row, tensor in rows
            if (tensor.shape, str(tensor.dtype))
            != (layout.shape(row.length), f"torch.{layout.dtype}")
        ]
        infinite = [row.id for row, tensor in rows if not is_finite(tensor)]
        return [
            Check.of_offenders(
                "shapes",
                misshapen,
                f"the tensors of {some(misshapen)} do not have their planned shape and type",
            ),
            Check.of_offenders(
                "finite",
                infinite,
                f"NaN or infinity in {some(infinite)}. Check the model's weights; with float16 as "
                "--compute-dtype or --store-dtype, use bfloat16.",
            ),
        ]

    def _place(self, record: dict[str, Any]) -> Place | None:
        if record["file"] is not None:
            return Place(record["file"], record["offset"], record["checksum"])
        if record["encoded_by"] == record["unit"]:
            return None
        return self._places_in(record["encoded_by"]).get(record["key"])

    def _read_places(self, unit: int) -> dict[str, Place]:
        receipt = read_receipt(self._folder, self._plan, unit)
        shard = read_shard(self._folder.root / receipt.file) if receipt and receipt.file else None
        return {row.key: place for row, place in shard.rows} if shard else {}

    def _copy(self, row: Row, place: Place | None) -> Tensor | None:
        if place is None:
            return None
        layout = self._plan.layout
        data = read_checked(self._folder.root, place, row.length * layout.token_bytes)
        if data is not None:
            return as_tensor(data, layout.dtype, layout.shape(row.length))
        if place.file not in self._plan.damaged:
            log.warning("%s is damaged. The next run builds it again.", place.file)
            mark_damaged(self._folder, place.file)
        return None

    def _trial_rows(self, draft: Draft) -> list[Row]:
        """A few of this unit's rows, then the longest that the plan has to encode."""
        rows = self._plan.rows
        lengths = numbers(rows["length"]) * np.array(rows["file"].is_null())
        candidates = [*draft.absent]
        if lengths.any():
            candidates.append(_row(rows.slice(int(lengths.argmax()), 1).to_pylist()[0]))
        longest = max(candidates, key=lambda row: row.length)
        others = [row for row in draft.absent if row.key != longest.key]
        few = random.Random(draft.unit).sample(others, min(_TRIAL_ROWS - 1, len(others)))
        return [*few, longest]


def _row(record: dict[str, Any]) -> Row:
    return Row(**{column.name: record[column.name] for column in fields(Row)})
