"""One snapshot becomes one item, or a list of what is wrong with it."""

import itertools
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensorkiln.core.errors import InputError
from tensorkiln.probes.grid import regular_grid
from tensorkiln.probes.layouts import LAYOUTS
from tensorkiln.probes.manifest import ROLES
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.snapshot import Place

Content = dict[str, Any]
"""An item as it is saved."""
Records = Mapping[Place, torch.Tensor]
_NAMED_PLACES = 3


class RefusedError(Exception):
    def __init__(self, problems: dict[str, str]) -> None:
        self.problems = problems
        """What is wrong, by the name of the check that found it."""


def normalise(
    settings: ProbeSettings, name: str, prompt_id: int, path: Path
) -> tuple[Content, Records]:
    """The item, and the records that it was made from."""
    family = settings.every_family()[name]
    moments = list(itertools.product(range(settings.chunks), range(settings.steps)))
    wanted = [Place(layer, *moment) for layer in family.layers for moment in moments]
    try:
        snapshot = LAYOUTS[family.layout].read(path, wanted)
    except InputError as error:
        raise RefusedError({"snapshots_readable": f"{path} {error}."}) from error

    records = {place: _as_matrix(record) for place, record in snapshot.records.items()}
    shapes = Counter(record.shape for record in records.values() if record is not None)
    shape = max(shapes, key=shapes.__getitem__, default=torch.Size([0, 0]))
    usable = {p: r for p, r in records.items() if r is not None and r.shape == shape}
    features = {}
    for role, layer in zip(ROLES, family.layers, strict=True):
        # numpy asks for huge pages and torch does not: far fewer page faults.
        block = np.empty((settings.chunks, settings.steps, *shape), np.float16)
        features[role] = torch.from_numpy(block)
        for chunk, step in moments:
            features[role][chunk, step] = usable.get(Place(layer, chunk, step), 0)

    problems = {}
    if snapshot.prompt_id not in (None, prompt_id):
        problems["prompt_ids_match"] = (
            f"says inside that it is prompt {snapshot.prompt_id}, not {prompt_id}. Rename it."
        )
    if absent := [str(place) for place in wanted if place not in records]:
        problems["records_complete"] = (
            f"has no record for {_first(absent)}. Record it again, or lower --chunks or --steps."
        )
    if odd := [f"{p} is {_kind(r)}" for p, r in snapshot.records.items() if p not in usable]:
        expected = list(shape) if usable else "[tokens, width]"
        problems["shapes_agree"] = (
            f"should hold floats of shape {expected}, but {_first(odd)}. Record it again."
        )
    if usable and not all(bound.isfinite() for f in features.values() for bound in f.aminmax()):
        problems |= _value_problems(usable)
    if problems:
        raise RefusedError({check: f"{path} {text}" for check, text in problems.items()})

    timesteps = family.timesteps or snapshot.timesteps
    coords = regular_grid(family.grid, settings.max_tokens) if family.grid else snapshot.coords
    content = {
        "prompt_id": prompt_id,
        "prompt": f"prompt_{prompt_id:04d}" if snapshot.prompt is None else snapshot.prompt,
        "seed": snapshot.seed,
        "model_family": name,
        "model_variant": family.variant,
        "features": features,
        "timesteps": np.array(timesteps, dtype=np.float32),
        "coords": coords,
    }
    return content, usable


def _as_matrix(record: object) -> torch.Tensor | None:
    """The record as a `[tokens, width]` float tensor, if it is one."""
    if isinstance(record, np.ndarray) and record.dtype.char in "efd":
        record = torch.from_numpy(np.require(record, record.dtype.newbyteorder("="), ["C", "W"]))
    if not isinstance(record, torch.Tensor) or record.layout != torch.strided or record.is_meta:
        return None
    if record.ndim != 2 or not record.numel() or not record.is_floating_point():
        return None
    return record.detach()


def _kind(record: object) -> str:
    if isinstance(record, torch.Tensor | np.ndarray):
        return f"{str(record.dtype).removeprefix('torch.')} {list(record.shape)}"
    return f"a {type(record).__name__}"


def _value_problems(records: Records) -> dict[str, str]:
    not_finite, too_large = [], []
    for place, record in records.items():
        largest = record.double().abs().max()
        if not largest.isfinite():
            not_finite.append(f"{'a NaN' if largest.isnan() else 'an infinity'} at {place}")
        elif largest.half().isinf():
            too_large.append(f"{largest:.6g} at {place}")
    problems = {}
    if not_finite:
        problems["values_finite"] = f"has {_first(not_finite)}. Record it again."
    if too_large:
        problems["values_fit_float16"] = (
            f"overflows float16 (65504) with {_first(too_large)}. Scale it down when recording."
        )
    return problems


def _first(places: list[str]) -> str:
    more = len(places) - _NAMED_PLACES
    return "; ".join(places[:_NAMED_PLACES]) + (f" and {more} more" if more > 0 else "")


def first_difference(one: Content, other: Content, layers: tuple[int, ...]) -> str | None:
    for role, layer in zip(ROLES, layers, strict=True):
        left, right = one["features"][role], other["features"][role]
        if left.shape != right.shape:
            return "their shapes"
        if not torch.equal(left, right):
            return str(Place(layer, *(left != right).flatten(2).any(2).nonzero()[0].tolist()))
    others = (key for key in one if key != "features")
    return next((key for key in others if not np.array_equal(one[key], other[key])), None)


def first_mismatch(saved: Content, records: Records, layers: tuple[int, ...]) -> Place | None:
    """Compare one token of every record with numpy's own conversion to float16."""
    for turn, (place, record) in enumerate(records.items()):
        token = turn % len(record)
        stored = saved["features"][ROLES[layers.index(place.layer)]][place.chunk, place.step, token]
        if not np.array_equal(stored.numpy(), record[token].float().numpy().astype(np.float16)):
            return place
    return None
