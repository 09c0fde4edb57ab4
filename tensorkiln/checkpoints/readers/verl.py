"""verl's FSDP checkpoints: each rank's file maps names to its own piece of a DTensor."""

import re
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from tensorkiln.checkpoints.readers.archive import (
    SavedDTensor,
    SavedTensor,
    expecting,
    read_archives,
    require_tensor,
)
from tensorkiln.checkpoints.readers.stored import Index, Shape, StoredTensor, mixture
from tensorkiln.checkpoints.sources import SourceFiles, names_in
from tensorkiln.core.errors import InputError
from tensorkiln.core.wording import some

RANK_FILE = re.compile(r"model_world_size_(\d{1,6})_rank_\d+\.pt")
# verl writes these after the first rank's weights. Older versions have only config.json.
_LAST_FILES = ("fsdp_config.json", "config.json", "huggingface/config.json")


def why_unsaved(folder: Path, names: list[str]) -> str | None:
    if any((folder / name).is_file() for name in _LAST_FILES):
        return None
    return f"it has no {_LAST_FILES[0]}, so it is still being saved. Wait for it, or copy it again."


def read_index(folder: Path, sources: SourceFiles) -> Index:
    names = names_in(folder)
    sizes = sorted({int(found[1]) for found in map(RANK_FILE.fullmatch, names) if found})
    if len(sizes) > 1:
        raise mixture(folder, f"it has files of the world sizes {some(sizes)}")
    endings = [f"_world_size_{size}_rank_{rank}.pt" for size in sizes for rank in range(size)]
    files = [f"model{ending}" for ending in endings]
    ranks = read_archives(folder, files, sources)
    extras = sorted({f"extra_state{ending}" for ending in endings}.intersection(names))

    with expecting(folder, "verl"):
        schedulers = (one.get("lr_scheduler") for one in read_archives(folder, extras, sources))
        steps = {
            one.get("last_epoch"): name for one, name in zip(schedulers, extras, strict=True) if one
        }
        if len(steps) > 1:
            raise mixture(folder, " and ".join(f"{n} is of step {at}" for at, n in steps.items()))
        for name, state in zip(files, ranks, strict=True):
            if odd := sorted(state.keys() ^ ranks[0].keys()):
                raise mixture(folder, f"only one of {files[0]} and {name} has {some(odd)}")
        index = {}
        for key, first in ranks[0].items():
            if isinstance(first, SavedDTensor):
                index[key] = _join(folder, key, [state[key] for state in ranks])
            elif isinstance(first, SavedTensor):
                index[key] = first.whole(key)
            else:
                require_tensor(folder / files[0], key, first)
    return index


def _join(folder: Path, key: str, pieces: list[SavedDTensor]) -> StoredTensor:
    spec: dict[str, Any] = pieces[0].spec.state
    kinds = [type(placement).__name__ for placement in spec["placements"]]
    if kinds.count("Shard") > 1 or set(kinds) - {"Shard", "Replicate"}:
        raise InputError(
            f"{folder}: {key} is placed as {some(kinds)}, and only FSDP's own sharding is read. "
            "Save the model with torch.distributed.checkpoint."
        )
    axis = kinds.index("Shard") if "Shard" in kinds else None
    dim = None if axis is None else spec["placements"][axis].state["dim"]
    replicas: dict[Shape, dict[int, SavedTensor]] = {}
    for piece in pieces:
        place = list(piece.spec.state["mesh"].state["_coordinate_on_dim"])
        position = 0 if axis is None else place.pop(axis)
        if other := replicas.setdefault(tuple(place), {}).get(position):
            raise mixture(folder, f"{other.file.name} and {piece.local.file.name} are of one rank")
        replicas[tuple(place)][position] = piece.local

    shape = tuple(spec["tensor_meta"].arguments[0])
    first, *others = (_joined(key, shape, dim, replicas[place]) for place in sorted(replicas))
    return replace(first, copies=tuple(others[:1]))


def _joined(key: str, shape: Shape, dim: int | None, row: dict[int, SavedTensor]) -> StoredTensor:
    # With more ranks than rows, some ranks hold nothing.
    pieces = [row[position] for position in sorted(row) if 0 not in row[position].shape]
    starts = accumulate((0 if dim is None else piece.shape[dim] for piece in pieces), initial=0)
    chunks = tuple(
        piece.at(tuple(start if axis == dim else 0 for axis in range(len(shape))))
        for piece, start in zip(pieces, starts, strict=False)
    )
    return StoredTensor(key, (key,), row[min(row)].dtype, shape, chunks)
