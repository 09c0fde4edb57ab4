"""The store's encoder for a model that takes batches of pictures of one shape."""

import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from threading import Event, Lock
from typing import Protocol

import av
import PIL
import torch
from torch import Tensor

from tensorkiln.compute import devices
from tensorkiln.compute.lanes import drain_in_lanes, lane_count
from tensorkiln.compute.queued import when_ready
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import KilnError
from tensorkiln.core.files.members import Readable
from tensorkiln.core.progress import Advance, log
from tensorkiln.store.format.rows import Row
from tensorkiln.store.pipeline import BadInput
from tensorkiln.vision.decoding import Decoding, decode_again

Tensors = dict[str, Tensor]
Batch = list[tuple[Row, Tensors]]

_WAITING_BATCHES = 16


class Model(Protocol):
    device: torch.device
    dtype: torch.dtype
    budget: int
    """The most tokens in a batch, as rows count them."""
    tokens_at_once: int
    """The most that all of a CPU's lanes may hold."""
    smaller: str
    """The remedy for a picture that is too large."""

    def read(self, file: Readable, rows: Sequence[Row], stop: Event | None) -> list[Tensors]:
        """Each row's inputs, on the CPU. Several threads call it."""

    def encode(self, batch: Tensors) -> Tensors:
        """In the stored type, without waiting for the device. Several lanes call it."""

    def check(self, row: Row, inputs: Tensors, encoded: Tensors) -> Check: ...


class BatchEncoder:
    def __init__(self, model: Model, **versions: str) -> None:
        self._model, self._budget = model, model.budget
        self._most_lanes = lane_count(model.device)  # it depends on the thread that asks
        decoders = {"pillow": PIL.__version__, "av": av.__version__}
        self.record = devices.announce(model.device, model.dtype) | decoders | versions
        self.loaded_at = time.time()

    def prepare(self, rows: Sequence[Row]) -> Decoding[Tensors]:
        """A unit's pixels would not fit in memory, so only its first files are decoded now."""
        ahead = 2 * self._lanes(rows) * self._budget
        # The largest first: a lack of memory shows early, and small ones even out the lanes.
        return Decoding(
            rows, self._model.read, ahead, lambda row: [-row.length, *(row.sizes or {}).values()]
        )

    def encode(self, prepared: Decoding[Tensors], advance: Advance) -> Sequence[Tensors | BadInput]:
        results: dict[str, Tensors | BadInput] = {}
        lanes, counting = self._lanes(prepared.rows), Lock()
        share = sum(row.length for row in prepared.rows) // lanes

        def finish(rows: Sequence[Row], found: Sequence[Tensors | BadInput]) -> None:
            with counting:
                results.update(zip((row.key for row in rows), found, strict=True))
                advance(len(rows))

        def readable() -> Iterable[tuple[Row, Tensors]]:
            for row, inputs in prepared:
                if isinstance(inputs, BadInput):
                    finish([row], [inputs])
                else:
                    yield row, inputs

        def run(batch: Batch) -> None:
            finish([row for row, _ in batch], self._encode_in_memory(batch))

        with closing(prepared):
            batches = by_shape(readable(), lambda: min(self._budget, share))
            drain_in_lanes(run, batches, lanes, self._model.device)
        return when_ready(self._model.device, lambda: [results[row.key] for row in prepared.rows])

    def check(self, row: Row, encoded: Tensors) -> Check:
        return self._model.check(row, decode_again(row, self._model.read), encoded)

    def _lanes(self, rows: Sequence[Row]) -> int:
        """Fewer lanes get more cores each."""
        largest = max(self._budget, *(row.length for row in rows))
        return max(1, min(self._most_lanes, len(rows), self._model.tokens_at_once // largest))

    def _encode_in_memory(self, batch: Batch) -> list[Tensors]:
        try:
            return self._encode(batch)
        except (MemoryError, RuntimeError) as error:
            if not devices.is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback holds the failed pass's tensors.
        if len(batch) == 1:
            raise KilnError(f"Out of memory on {batch[0][0].id!r} alone. {self._model.smaller}")
        half = len(batch) // 2
        self._budget = min(self._budget, half * batch[0][0].length)
        log.warning("Out of memory. Going on with %s tokens a batch.", f"{self._budget:,}")
        return self._encode_in_memory(batch[:half]) + self._encode_in_memory(batch[half:])

    def _encode(self, batch: Batch) -> list[Tensors]:
        """On a GPU, both copies are asynchronous: the results are valid only `when_ready`."""
        stacked = {name: torch.stack([one[name] for _, one in batch]) for name in batch[0][1]}
        placed = {name: devices.to_device(one, self._model.device) for name, one in stacked.items()}
        encoded = self._model.encode(placed)
        on_host = {name: one.to("cpu", non_blocking=True) for name, one in encoded.items()}
        return [{name: one[at] for name, one in on_host.items()} for at in range(len(batch))]


def by_shape(items: Iterable[tuple[Row, Tensors]], budget: Callable[[], int]) -> Generator[Batch]:
    """Batches of one shape and at most `budget()` tokens. A larger picture goes alone."""
    waiting: dict[tuple[torch.Size, ...], Batch] = defaultdict(list)
    held = 0
    for row, inputs in items:
        shape = tuple(one.shape for one in inputs.values())
        waiting[shape].append((row, inputs))
        held += row.length
        if (len(waiting[shape]) + 1) * row.length <= budget():
            if held <= _WAITING_BATCHES * budget():
                continue
            shape = next(iter(waiting))  # too many shapes are waiting: the oldest goes as it is
        batch = waiting.pop(shape)
        held -= sum(one.length for one, _ in batch)
        yield batch
    yield from waiting.values()
