"""Build and check one unit: copy each row whose key is stored, and encode the rest."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from threading import Lock
from typing import Any

from tensorkiln.core.checks import Check, require_passed
from tensorkiln.core.files.records import Json
from tensorkiln.core.progress import Advance, log
from tensorkiln.core.wording import some
from tensorkiln.storage.interface import Bytes
from tensorkiln.store.format.folder import DAMAGE, Folder
from tensorkiln.store.format.rows import Row
from tensorkiln.store.format.shards import assemble_shard, fetch_row, mark_damaged, read_shard
from tensorkiln.store.format.tables import Table
from tensorkiln.store.format.tensors import is_finite, to_bytes
from tensorkiln.store.pipeline import BadInput, Encoder
from tensorkiln.store.write.plan import (
    CachePlan,
    Copy,
    Receipt,
    read_receipt,
    unit_rows,
    write_receipt,
)

_SAMPLING_SHARE_OF_TIME = 0.03
_TRIAL_ROWS = 4


@dataclass
class OpenShard:
    """A unit on its way to becoming a shard."""

    unit: int
    rows: list[Row]
    data: dict[str, Sequence[Bytes]] = field(default_factory=dict)
    """The bytes of each key's tensors."""
    absent: list[Row] = field(default_factory=list)
    """One row for each key that has to be encoded."""
    prepared: Any = None
    encoded: Sequence[Any] = ()
    check: Check | None = None
    started: float | None = None
    """When encoding began, until its results are there."""
    seconds: float = 0.0
    record: Json = field(default_factory=dict)

    def drop(self) -> None:
        """Stop what `prepare` began, unless `encode` has taken it."""
        if hasattr(self.prepared, "close"):
            self.prepared.close()


class Builder:
    """`gather` and `write` may run in threads beside `encode`. The model loads on first need."""

    def __init__(
        self, folder: Folder, plan: CachePlan, load_encoder: Callable[[Sequence[Row]], Encoder]
    ) -> None:
        self._folder, self._plan, self._load_encoder = folder, plan, load_encoder
        self._table = Table(folder, plan.layers)
        self._encoder: Encoder | None = None
        self._encoding_seconds = self._sampling_seconds = self._ready_at = 0.0
        self._timing = Lock()
        self._rows_in = lru_cache(maxsize=32)(self._read_rows)

    def gather(self, unit: int) -> OpenShard:
        """Copy what is stored, and get the rest ready for the model."""
        shard = OpenShard(unit, [])
        absent: dict[str, Row] = {}
        planned = unit_rows(self._table, unit)
        firsts = {row.key: (row, copy) for row, copy in reversed(planned) if copy is not None}
        copies = dict(
            zip(
                firsts,
                self._folder.each(lambda pair: self._copy(*pair), firsts.values()),
                strict=True,
            )
        )
        for row, copy in planned:
            shard.rows.append(row)
            if row.key in firsts and row.key not in shard.data:
                # Another row with this key may lie in a shard that is sound.
                data = copies[row.key] or (row is not firsts[row.key][0] and self._copy(row, copy))
                if data:
                    shard.data[row.key] = data
            absent.setdefault(row.key, row)
        shard.absent = [row for key, row in absent.items() if key not in shard.data]
        if shard.absent and self._encoder:
            shard.prepared = self._encoder.prepare(shard.absent)
        return shard

    def load(self, shard: OpenShard) -> None:
        if shard.absent and self._encoder is None:
            self._encoder = self._load_encoder(self._trial_rows(shard))

    def encode(self, shard: OpenShard, advance: Advance) -> None:
        """A GPU may still be at work when this returns. `write` waits for it."""
        advance(len(shard.rows) - len(shard.absent))
        if not shard.absent or self._encoder is None:
            return
        shard.started = time.monotonic()
        prepared, shard.prepared = shard.prepared or self._encoder.prepare(shard.absent), None
        shard.encoded = self._encoder.encode(prepared, advance)
        shard.record = self._encoder.record
        if isinstance(shard.encoded, list):  # done already, so a busy writer is not in its time
            self._await_results(shard)
        if self._sampling_seconds > _SAMPLING_SHARE_OF_TIME * self._encoding_seconds:
            return

        results = self._await_results(shard)
        made = [(row, one) for row, one in results if row.length and not isinstance(one, BadInput)]
        if made:
            started = time.monotonic()
            shard.check = self._encoder.check(*random.Random(shard.unit).choice(made))
            self._sampling_seconds += time.monotonic() - started

    def write(self, shard: OpenShard) -> Receipt:
        """Check the unit, and only then store it."""
        folder, plan = self._folder, self._plan
        results = self._await_results(shard)
        reasons = {row.key: one.reason for row, one in results if isinstance(one, BadInput)}
        made = [(row, self._named(one)) for row, one in results if row.key not in reasons]
        checks = [*self._checks(made), *filter(None, [shard.check])]
        require_passed(f"Unit {shard.unit} of {folder.root} was not stored:", checks)
        for row, named in made:
            shard.data[row.key] = [to_bytes(named[kind.name], kind) for kind in plan.spec.tensors]
        rows = [(row, shard.data[row.key]) for row in shard.rows if row.key not in reasons]
        about = {"encoder": shard.record, "check": shard.check and asdict(shard.check)}
        name, parts = assemble_shard(shard.unit, plan.spec, rows, about)
        receipt = Receipt(
            unit=shard.unit,
            file=name if rows else None,
            file_bytes=sum(map(len, parts)),
            encoded=len(made),
            copied=len(rows) - len(made),
            tokens=sum(row.length for row, _ in made),
            seconds=shard.seconds,
            encoder_loaded_at=self._encoder.loaded_at if self._encoder else None,
            finished_at=time.time(),
            encoder=shard.record,
            checked=shard.check is not None,
            bad={row.id: reasons[row.key] for row in shard.rows if row.key in reasons},
        )
        # The receipt counts only once its file exists, so that write commits both.
        write_receipt(folder, plan, receipt)
        if rows:
            folder.storage.write(name, parts)
            folder.delete([DAMAGE + name])  # a damaged shard may come back under its own name
        return receipt

    def _await_results(self, shard: OpenShard) -> list[tuple[Row, Any]]:
        """A shard's seconds leave out those that it spent queued behind the one before."""
        results = list(zip(shard.absent, shard.encoded, strict=True))
        with self._timing:
            if shard.started is not None:
                began, self._ready_at = max(shard.started, self._ready_at), time.monotonic()
                shard.seconds, shard.started = self._ready_at - began, None
                self._encoding_seconds += shard.seconds
        return results

    def _named(self, encoded: Any) -> Mapping[str, Any]:
        return (
            encoded if isinstance(encoded, Mapping) else {self._plan.spec.tensors[0].name: encoded}
        )

    def _checks(self, made: list[tuple[Row, Mapping[str, Any]]]) -> list[Check]:
        kinds = self._plan.spec.tensors
        misshapen = [
            row.id
            for row, named in made
            if {name: (list(one.shape), str(one.dtype)) for name, one in named.items()}
            != {kind.name: (kind.shape_of(row), f"torch.{kind.dtype}") for kind in kinds}
        ]
        infinite = [row.id for row, named in made if not all(map(is_finite, named.values()))]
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

    def _read_rows(self, unit: int) -> dict[str, Row]:
        receipt = read_receipt(self._folder, self._plan, unit)
        shard = read_shard(self._folder, receipt.file) if receipt and receipt.file else None
        return {row.key: row for row in shard.rows} if shard else {}

    def _copy(self, row: Row, copy: Copy) -> Sequence[Bytes] | None:
        if isinstance(copy, int):
            stored = None if copy == row.unit else self._rows_in(copy).get(row.key)
        else:
            stored = row._replace(file=copy[0], places=copy[1]) if copy else None
        data = fetch_row(self._folder, self._plan.spec, stored) if stored else None
        if stored and data is None and stored.file not in self._plan.damaged:
            log.warning("%s is damaged. The next run builds it again.", stored.file)
            mark_damaged(self._folder, stored.file)
        return data

    def _trial_rows(self, shard: OpenShard) -> list[Row]:
        """A few of this unit's rows, then the longest that the plan has to encode."""
        unit = self._plan.longest
        planned = [] if unit is None else unit_rows(self._table, unit)
        candidates = [*shard.absent, *(row for row, copy in planned if copy is None)]
        longest = max(candidates, key=lambda row: row.length)
        others = [row for row in shard.absent if row.key != longest.key]
        few = random.Random(shard.unit).sample(others, min(_TRIAL_ROWS - 1, len(others)))
        return [*few, longest]
