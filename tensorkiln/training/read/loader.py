"""The loader of a training set: what each step holds, read ahead in threads, and its state."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorkiln.core.errors import InputError
from tensorkiln.core.formats import require_known_format
from tensorkiln.store.format.rows import MIRRORED, text_hash
from tensorkiln.store.read.sampler import place_among_ranks
from tensorkiln.training.format import Sample
from tensorkiln.training.read.assembly import Batch, Choice, assemble
from tensorkiln.training.read.fetching import Fetcher, Step
from tensorkiln.training.read.order import Integers, Order, batched, for_ranks, mixed
from tensorkiln.training.read.samples import Samples

_FORMAT = 1


class LoaderOptions(NamedTuple):
    """All that decides an epoch, beside the set and the batch size."""

    seed: int
    caption_dropout: float
    shuffle: bool
    sample_latents: bool
    drop_last: bool


class _Epoch(NamedTuple):
    number: int
    order: Order
    resolutions: Integers
    """Of each item. An item is one of a sample's repeats."""


class Loader:
    """It is no `DataLoader`, so that accelerate's `prepare` does not share it out a second time."""

    def __init__(
        self,
        samples: Samples,
        batch_size: int,
        options: LoaderOptions,
        rank: int | None,
        world_size: int | None,
        num_workers: int,
        device: str | torch.device | None,
    ) -> None:
        self._rank, self._ranks = place_among_ranks(batch_size, rank, world_size)
        if not 0 <= options.caption_dropout <= 1 or num_workers < 0:
            raise ValueError("Give a caption_dropout from 0 to 1, and num_workers of 0 or more.")
        if not len(samples):
            raise InputError("This part of the set has no samples. Give `split` another share.")
        self._samples, self._size, self._options = samples, batch_size, options
        self._workers, self._device = num_workers, None if device is None else torch.device(device)
        self._copies = [one for one in samples._setup["copies"] if not one.endswith(MIRRORED)]
        self._epoch, self._pass = 0, object()
        # The batch sizes that this epoch has had, each with the items consumed at it.
        self._stages = [[batch_size, 0]]
        self._all_given = False
        self._length: tuple[int, int] | None = None

    @property
    def epoch(self) -> int:
        """It goes up by one when a pass has run to its end."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. The one under way keeps its place."""
        if epoch != self._epoch or self._all_given:
            self._epoch, self._stages, self._pass = int(epoch), [[self._size, 0]], object()
            self._all_given = False

    def __len__(self) -> int:
        """The steps of the whole epoch."""
        if not self._length or self._length[0] != self._epoch:
            order = self._plan([[self._size, 0]]).order
            bounds = for_ranks(order, 0, self._ranks, drop_last=self._options.drop_last)
            self._length = self._epoch, (len(bounds) - 1) // self._ranks
        return self._length[1]

    def __iter__(self) -> Iterator[Batch]:
        """What is left of the epoch."""
        if self._all_given:  # a loop that counts its steps never asks for the end
            self.set_epoch(self._epoch + 1)
        epoch, stage = self._plan(self._stages), self._stages[-1]
        bounds = for_ranks(epoch.order, stage[1], self._ranks, drop_last=self._options.drop_last)
        steps = (len(bounds) - 1) // self._ranks
        if not steps and not any(done for _, done in self._stages):
            raise InputError("With drop_last, no step is left. Lower batch_size, or drop the flag.")
        self._pass = own = object()

        def choose(step: int) -> Step:
            start, end = bounds[step * self._ranks + self._rank :][:2]
            items = epoch.order.items[start:end]
            # Where items run out before ranks do, a rank takes one a second time.
            spare = [epoch.order.items[self._rank % len(epoch.order.items)]]
            return self._step(epoch, items.tolist() or spare)

        with Fetcher(self._samples._caches, choose, steps, self._size) as fetcher:
            batches = _read_ahead(lambda step: self._batch(fetcher, step), steps, self._workers)
            for step, batch in enumerate(batches, 1):
                stage[1], self._all_given = int(bounds[step * self._ranks]), step == steps
                yield self._placed(batch)
                if self._pass is not own:
                    raise RuntimeError("The loader was moved or iterated again during this pass.")
        self.set_epoch(self._epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank. It counts the batches handed out, and none that is read ahead."""
        place = {"epoch": self._epoch, "stages": [list(stage) for stage in self._stages]}
        return {"format": _FORMAT, **self._terms(), **place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The ranks, the workers and the batch size may all be others than before."""
        if not state.keys() >= self.state_dict().keys():
            raise InputError("This is not the state of a training set's loader.")
        require_known_format("The loader's state", state["format"], _FORMAT)
        if (version := state["version"]) != self._samples.version:
            raise InputError(
                f"The loader's state is of version {version} of the set, and this is version "
                f"{self._samples.version}. Open that with TrainingSet(path, version={version!r}), "
                "or leave the state out and call set_epoch."
            )
        for name, now in self._terms().items():
            if state[name] != now:
                raise InputError(
                    f"The loader's state was saved with {name}={state[name]!r}, and this one has "
                    f"{now!r}. Use the same, or leave the state out and call set_epoch."
                )
        stages = [[size, done] for size, done in state["stages"] if done]
        if not stages or stages[-1][0] != self._size:
            stages.append([self._size, 0])
        self._epoch, self._stages, self._pass = state["epoch"], stages, object()
        self._all_given = False

    def _terms(self) -> dict[str, Any]:
        """What the order depends on."""
        split = [edge / 2**64 for edge in self._samples._share]
        chosen = {name: getattr(self._options, name) for name in ("seed", "shuffle", "drop_last")}
        return {"version": self._samples.version, "split": split, **chosen}

    @cached_property
    def _items(self) -> tuple[Integers, Integers, Integers]:
        """Each item's sample and its number among that sample's repeats, and the buckets."""
        repeats = self._samples._column("repeats")
        samples = np.repeat(np.arange(len(repeats)), repeats)
        numbers = np.arange(len(samples)) - (np.cumsum(repeats) - repeats)[samples]
        shapes = np.stack([self._samples._column(f"bucket{n}") for n in range(len(self._copies))])
        return samples, numbers, np.searchsorted(np.unique(shapes), shapes)

    def _plan(self, stages: list[list[int]]) -> _Epoch:
        (samples, numbers, buckets), options = self._items, self._options
        salt = text_hash(f"{options.seed} {self._epoch}")
        resolutions = np.zeros(len(samples), np.int64)
        if len(buckets) > 1 and options.shuffle:
            draws = mixed(
                mixed(self._samples._column("hash"), salt)[samples], numbers.astype(np.uint64)
            )
            resolutions = (draws % np.uint64(len(buckets))).astype(np.int64)
        left, own = np.arange(len(samples)), buckets[resolutions, samples]
        for number, (size, done) in enumerate(stages):
            seed = [*divmod(salt, 2**32), number] if options.shuffle else None
            order = batched(left, own, size, seed, drop_last=options.drop_last)
            if number + 1 < len(stages):
                left = np.setdiff1d(left, order.items[:done], assume_unique=True)
        return _Epoch(self._epoch, order, resolutions)

    def _step(self, epoch: _Epoch, items: list[int]) -> Step:
        samples, numbers, _ = self._items
        ids = [self._samples._id_at(samples[item]) for item in items]
        choices = [
            self._choose(
                id, f"{epoch.number} {numbers[item]}", self._copies[epoch.resolutions[item]]
            )
            for id, item in zip(ids, items, strict=True)
        ]
        return ids, choices

    def _batch(self, fetcher: Fetcher, step: int) -> Batch:
        ids, choices = fetcher.take(step)
        batch = {"ids": ids} | assemble(fetcher.caches, self._samples._setup, choices)
        batch["mirrored"] = torch.tensor([choice.copy.endswith(MIRRORED) for choice in choices])
        if self._device and self._device.type == "cuda":
            with torch.cuda.device(self._device):  # a new thread starts on GPU 0
                return _each_tensor(batch, lambda tensor: tensor.pin_memory())
        return batch

    def _choose(self, id: str, when: str, copy: str) -> Choice:
        options, sample = self._options, Sample.of(self._samples._row(id))

        def draw(what: str) -> int:
            return text_hash(f"{options.seed} {when} {what} {id}")

        caption = sample.captions[draw("caption") % len(sample.captions) if options.shuffle else 0]
        if options.shuffle and MIRRORED in self._samples._setup["copies"] and draw("mirror") % 2:
            copy += MIRRORED
        dropped = draw("dropout") < options.caption_dropout * 2**64
        noise = draw("latent") if options.sample_latents else None
        return Choice(sample.picture, copy, "" if dropped else caption, noise)

    def _placed(self, batch: Batch) -> Batch:
        if self._device is None:
            return batch
        return _each_tensor(batch, lambda tensor: tensor.to(self._device, non_blocking=True))


def _read_ahead(read: Callable[[int], Batch], steps: int, workers: int) -> Iterator[Batch]:
    """In threads: reading releases the GIL, and a process would have to copy each batch back."""
    if not workers:
        yield from map(read, range(steps))
        return
    pool = ThreadPoolExecutor(workers)
    try:
        ahead = deque(pool.submit(read, step) for step in range(min(steps, workers)))
        for step in range(steps):
            if step + workers < steps:
                ahead.append(pool.submit(read, step + workers))
            yield ahead.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _each_tensor(batch: Batch, change: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(changed, value))
        return change(value) if isinstance(value, torch.Tensor) else value

    return {name: changed(value) for name, value in batch.items()}
