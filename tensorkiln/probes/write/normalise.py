"""One snapshot becomes one item, or a list of what is wrong with it."""

import itertools
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.atomic import temporary_path
from tensorkiln.core.files.signatures import HEAD_BYTES, describe
from tensorkiln.probes.read.manifest import PRIVATE
from tensorkiln.probes.settings import ProbeSettings, SnapshotFamily
from tensorkiln.probes.snapshots.grid import regular_grid
from tensorkiln.probes.snapshots.layouts import LAYOUTS, SnapshotLayout
from tensorkiln.probes.snapshots.snapshot import Place, Snapshot

Content = dict[str, Any]
"""An item as it is saved."""
Records = Mapping[Place, torch.Tensor]
_NAMED_PLACES = 3
# Mapping keeps unwanted layers out of memory, and costs a copy.
_MAP_ABOVE_BYTES = 200_000_000


class UnusableSnapshotError(Exception):
    def __init__(self, problems: dict[str, str]) -> None:
        self.problems = problems
        """What is wrong, by the name of the check that found it."""


class Axes(NamedTuple):
    """What an item's roles, chunks and steps are called in its snapshot."""

    layers: Mapping[str, int | str]
    chunks: Sequence[int]
    steps: Sequence[int]

    def places(self) -> dict[tuple[str, int, int], Place]:
        """By role, and by index along the item's chunks and steps."""
        every = itertools.product(
            self.layers.items(), enumerate(self.chunks), enumerate(self.steps)
        )
        return {
            (role, row, column): Place(layer, chunk, step)
            for (role, layer), (row, chunk), (column, step) in every
        }


class Normalised(NamedTuple):
    content: Content
    records: Records
    """Those that it was made from."""
    axes: Axes
    options: dict[str, Any] | None
    """Those of our recorder, if that wrote the snapshot."""


def normalise(settings: ProbeSettings, name: str, prompt_id: int, path: Path) -> Normalised:
    family = settings.every_family()[name]
    chunks, steps = settings.moments(family)
    axes = Axes(family.roles, range(chunks or 0), range(steps or 0))
    try:
        wanted = list(axes.places().values())
        snapshot = _read(LAYOUTS[family.layout], path, wanted, settings.output_root / PRIVATE)
    except InputError as error:
        problem = _misnamed(path) or f"{path} {error}."
        raise UnusableSnapshotError({"snapshots_readable": problem}) from error
    if listed := snapshot.contents:
        layers = {layer: layer for layer in listed.positions}
        axes = Axes(layers, listed.chunks[:chunks], listed.steps[:steps])

    features, records, problems = _stacked(snapshot, axes)
    if snapshot.prompt_id not in (None, prompt_id):
        problem = f"says inside that it is prompt {snapshot.prompt_id}, not {prompt_id}. Rename it."
        problems = {"prompt_ids_match": problem} | problems
    if problems:
        raise UnusableSnapshotError({check: f"{path} {text}" for check, text in problems.items()})

    content = {
        "prompt_id": prompt_id,
        "prompt": f"prompt_{prompt_id:04d}" if snapshot.prompt is None else snapshot.prompt,
        "seed": snapshot.seed,
        "model_family": name,
        "model_variant": family.variant,
        "features": features,
        "timesteps": _timesteps(family, snapshot, axes),
        "coords": _coords(family, snapshot, settings.max_tokens),
    }
    if listed:
        content |= {
            "model_variant": family.variant or listed.options["variant"],
            "chunks": np.array(axes.chunks, np.int64),
            "steps": np.array(axes.steps, np.int64),
            "positions": listed.positions,
        }
    return Normalised(content, records, axes, listed.options if listed else None)


def _stacked(
    snapshot: Snapshot, axes: Axes
) -> tuple[dict[str, torch.Tensor], Records, dict[str, str]]:
    """The features by role, the records in them, and what is wrong by the name of its check."""
    places = axes.places()
    wanted = dict.fromkeys(places.values())
    records = {p: _as_matrix(record) for p, record in snapshot.records.items() if p in wanted}
    found = {place: record for place, record in records.items() if record is not None}
    counts = Counter(record.shape for record in found.values())
    usual = max(counts, key=counts.__getitem__, default=torch.Size([0, 0]))
    shapes = dict.fromkeys(axes.layers.values(), usual)
    if snapshot.contents:  # only such a file can vouch that its layers are meant to differ
        shapes |= {place.layer: record.shape for place, record in found.items()}
    usable = {p: record for p, record in found.items() if record.shape == shapes[p.layer]}

    features = {}
    for role, layer in axes.layers.items():
        # numpy asks for huge pages and torch does not: far fewer page faults.
        block = np.empty((len(axes.chunks), len(axes.steps), *shapes[layer]), np.float16)
        features[role] = torch.from_numpy(block)
    for (role, chunk, step), place in places.items():
        features[role][chunk, step] = usable.get(place, 0)

    problems = {}
    if absent := [str(place) for place in wanted if place not in records]:
        problems["records_complete"] = (
            f"has no record for {_first(absent)}. Record it again, or lower --chunks or --steps."
        )
    if odd := [f"{p} is {_kind(snapshot.records[p])}" for p in records if p not in usable]:
        expected = list(usual) if usable else "[tokens, width]"
        problems["shapes_agree"] = (
            f"should hold floats of shape {expected}, but {_first(odd)}. Record it again."
        )
    if usable and not all(bound.isfinite() for f in features.values() for bound in f.aminmax()):
        problems |= _value_problems(usable)
    return features, usable, problems


def _timesteps(family: SnapshotFamily, snapshot: Snapshot, axes: Axes) -> NDArray[np.float32]:
    timesteps = family.timesteps or snapshot.timesteps
    if snapshot.contents and snapshot.timesteps is not None:
        table = snapshot.timesteps[: len(axes.chunks), : len(axes.steps)]
        timesteps = table[0] if (table == table[0]).all() else table
    return np.array(() if timesteps is None else timesteps, dtype=np.float32)


def _coords(family: SnapshotFamily, snapshot: Snapshot, max_tokens: int) -> NDArray[np.int64]:
    if family.grid:
        return regular_grid(family.grid, max_tokens)
    return np.empty((0, 3), np.int64) if snapshot.coords is None else snapshot.coords


def _read(layout: SnapshotLayout, path: Path, wanted: list[Place], scratch: Path) -> Snapshot:
    if not layout.maps or path.stat().st_size <= _MAP_ABOVE_BYTES:
        return layout.read(path, wanted)
    copy = temporary_path(scratch)
    try:
        return layout.read(shutil.copyfile(path, copy), wanted)
    finally:
        copy.unlink(missing_ok=True)  # the map outlives the name


def _misnamed(path: Path) -> str | None:
    with path.open("rb") as file:
        content = describe(file.read(HEAD_BYTES))
    usual = (
        ["a safetensors file"] if path.suffix == ".safetensors" else ["a zip archive", "a pickle"]
    )
    if content is None or content.name in (*usual, "empty"):
        return None
    return f"{path} is {content.name}. {content.remedy or 'Record it again.'}"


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


def first_difference(one: Normalised, other: Normalised) -> str | None:
    if (one.axes, one.options) != (other.axes, other.options):
        return "what was recorded"
    left, right = dict(one.content), dict(other.content)
    features = left.pop("features"), right.pop("features")
    if any(tensor.shape != features[1][role].shape for role, tensor in features[0].items()):
        return "their shapes"
    for (role, chunk, step), place in one.axes.places().items():
        if not torch.equal(*(each[role][chunk, step] for each in features)):
            return str(place)
    return next((key for key in left if not _equal(left[key], right[key])), None)


def _equal(left: Any, right: Any) -> bool:
    if isinstance(left, dict):
        return all(np.array_equal(left[key], right[key]) for key in left)
    return np.array_equal(left, right)


def first_mismatch(saved: Content, source: Normalised) -> Place | None:
    """Compare one token of every record with numpy's own conversion to float16."""
    for turn, ((role, chunk, step), place) in enumerate(source.axes.places().items()):
        record = source.records[place]
        token = turn % len(record)
        stored = saved["features"][role][chunk, step, token]
        if not np.array_equal(stored.numpy(), record[token].float().numpy().astype(np.float16)):
            return place
    return None
