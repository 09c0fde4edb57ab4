"""Rows of the caches -> a batch, named and put together as the pipeline's own code does."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tensorkiln.store.format.rows import Row, Setup, TensorType
from tensorkiln.store.read.cache import Cache
from tensorkiln.training.families import FAMILIES
from tensorkiln.training.format import FEATURES, LATENTS
from tensorkiln.training.read.memory import empty

Batch = dict[str, Any]


class Choice(NamedTuple):
    """What one sample is, this time."""

    picture: str
    copy: str
    caption: str
    noise: int | None = None
    """The seed of its latent's draw. None for the mean."""


class _Column(NamedTuple):
    """One tensor of several rows."""

    cache: Cache
    rows: list[Row]
    kind: TensorType
    number: int

    @property
    def shapes(self) -> list[list[int]]:
        return list(map(self.kind.shape_of, self.rows))

    def fill(self, targets: Sequence[Tensor] | Tensor) -> None:
        for target, row in zip(targets, self.rows, strict=True):
            self.cache._read_into(target, row, self.kind, self.number)

    def stacked(self) -> Tensor:
        self.fill(batch := empty([len(self.rows), *self.shapes[0]], self.kind.dtype))
        return batch

    def each(self) -> list[Tensor]:
        self.fill(tensors := [empty(shape, self.kind.dtype) for shape in self.shapes])
        return tensors


def assemble(caches: Mapping[str, Cache], setup: Setup, choices: Sequence[Choice]) -> Batch:
    """The pictures are of one bucket."""
    family, captions = FAMILIES[setup["family"]], [choice.caption for choice in choices]
    means = _column(caches[LATENTS], [choice.picture + choice.copy for choice in choices])
    batch: Batch = {"latents": _latents(means, choices)}
    texts = {name: _column(caches[name], captions) for name in family.recipes if name in caches}
    main = texts.get(family.main or "")
    if main and family.lengths == "list":
        batch["prompt_embeds"] = main.each()
    else:
        batch["prompt_embeds"] = _states([texts[n] for n in family.side_by_side], main, setup)
    if family.pooled:
        # It is a CLIP cache's last tensor: its only one, or `text_embeds`.
        parts = [_column(caches[name], captions, -1).stacked() for name in family.pooled]
        batch["pooled_prompt_embeds"] = torch.cat(parts, dim=-1)
    if main and family.lengths == "mask":
        lengths = torch.tensor([row.length for row in main.rows])
        batch["prompt_embeds_mask"] = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    if family.ids == "sizes":
        batch["add_time_ids"] = torch.tensor(list(map(_size_ids, means.rows)), dtype=torch.float32)
    elif family.ids == "zeros":
        batch["text_ids"] = batch["prompt_embeds"].new_zeros(setup["length"], 3)
    elif family.ids == "positions":
        batch["text_ids"] = torch.zeros(len(choices), setup["length"], 4, dtype=torch.long)
        batch["text_ids"][..., 3] = torch.arange(setup["length"])
    if FEATURES in caches:
        features = _column(caches[FEATURES], [choice.picture for choice in choices])
        alike = all(isinstance(size, int) for size in features.kind.shape)
        batch["features"] = features.stacked() if alike else features.each()
    return batch | {"captions": [row.source for row in next(iter(texts.values())).rows]}


def ask_ahead(caches: Mapping[str, Cache], choices: Sequence[Choice]) -> None:
    """For just the tensors that `assemble` will read."""
    for name, own in caches.items():
        ids: dict[str, Any] = {
            LATENTS: lambda one: one.picture + one.copy,
            FEATURES: attrgetter("picture"),
        }
        found = list(map(own._find, map(ids.get(name, attrgetter("caption")), choices)))
        count = 1 if name == LATENTS and choices[0].noise is None else len(found[0][1])
        own._ask((one, number) for one in found for number in range(count))


def _column(cache: Cache, ids: Sequence[str], number: int = 0) -> _Column:
    found = list(map(cache._find, ids))
    kinds = found[0][1]
    return _Column(cache, [row for row, _ in found], kinds[number], number % len(kinds))


def _latents(means: _Column, choices: Sequence[Choice]) -> Tensor:
    latents = means.stacked()
    if choices[0].noise is not None:
        stds = means._replace(number=1).stacked()
        for latent, std, choice in zip(latents, stds, choices, strict=True):
            latent.addcmul_(std, _normal(choice.noise or 0, latent))
    return latents


def _normal(seed: int, like: Tensor) -> Tensor:
    """Each value is one of 65,536 quantiles: quicker than `randn`, and the same anywhere."""
    count = like.numel()
    picks = np.random.PCG64(seed).random_raw(-(-count // 4)).view(np.uint16)[:count]
    values = torch.from_numpy(_quantiles(like.dtype).take(picks, mode="wrap"))
    return values.view(like.dtype).view(like.shape)


@cache
def _quantiles(dtype: torch.dtype) -> NDArray[np.integer]:
    """As integers with the same bits, since numpy has no bfloat16."""
    shares = (torch.arange(1 << 16, dtype=torch.float64, device="cpu") + 0.5) / (1 << 16)
    bits = torch.int32 if dtype.itemsize == 4 else torch.int16
    quantiles: NDArray[np.integer] = torch.special.ndtri(shares).to(dtype).view(bits).numpy()
    return quantiles


def _states(clips: list[_Column], main: _Column | None, setup: Setup) -> Tensor:
    """The CLIP encoders' states side by side, and below them the main encoder's, in zeros."""
    first = (main or clips[0]).shapes
    above = clips[0].shapes[0][0] if clips else 0
    masked = FAMILIES[setup["family"]].lengths == "mask"
    below = max(length for length, _ in first) if masked else setup.get("length", 0)
    width = first[0][1] if main else setup.get("width") or sum(one.shapes[0][1] for one in clips)
    states = empty([len(first), above + below, width], (main or clips[0]).kind.dtype)
    left = 0
    for clip in clips:
        clip.fill(states[:, :above, left : (left := left + clip.shapes[0][1])])
    states[:, :above, left:] = 0
    ends = [above + length for length, _ in first] if main else [above] * len(first)
    if main:
        main.fill([row[above:end] for row, end in zip(states, ends, strict=True)])
    for row, end in zip(states, ends, strict=True):
        row[end:] = 0
    return states


def _size_ids(row: Row) -> list[int]:
    """SDXL's: the source's size, the crop's corner and the target's size, each height first."""
    info = json.loads(row.info or "")
    left, top, right, _ = info["crop"]
    left = info["scaled"][0] - right if info["mirrored"] else left
    return [*info["source_size"][::-1], top, left, *info["bucket"][::-1]]
