"""One reader for each recorder's file format."""

import math
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorkiln.core.errors import InputError
from tensorkiln.probes.settings import Layout
from tensorkiln.probes.unpickle import load_plain

# Mapping keeps unwanted layers out of memory, but kills the process if the recorder rewrites the
# file meanwhile. So only files that are too large to read whole are mapped.
_MAP_ABOVE_BYTES = 200_000_000


class Place(NamedTuple):
    layer: int
    chunk: int
    step: int

    def __str__(self) -> str:
        return f"layer {self.layer}, chunk {self.chunk}, step {self.step}"


@dataclass
class Snapshot:
    """What a file holds, unchecked. None stands for what its recorder does not save."""

    records: dict[Place, Any]
    prompt_id: int | None = None
    prompt: str | None = None
    seed: int = 0
    timesteps: NDArray[np.float32] | None = None
    coords: NDArray[np.int64] | None = None


def _read_self_forcing(path: Path, wanted: Sequence[Place]) -> Snapshot:
    saved = _load(path)
    layers = _field(saved, "records", Mapping)
    records = {}
    for place in wanted:
        layer = layers.get(f"block_{place.layer}_hidden")
        if isinstance(layer, Mapping) and (key := f"{place.chunk}:{place.step}") in layer:
            records[place] = layer[key]
    return _described(records, saved, id_key="run_index")


def _read_causal_forcing(path: Path, wanted: Sequence[Place]) -> Snapshot:
    saved = _load(path)
    features = _field(saved, "features", Mapping)
    keys = {place: f"{place.layer}:{place.chunk}:{place.step}" for place in wanted}
    records = {place: features[key] for place, key in keys.items() if key in features}
    return _described(records, saved, id_key="prompt_id")


def _load(path: Path) -> Any:
    return load_plain(path, mmap=path.stat().st_size > _MAP_ABOVE_BYTES)


def _field(saved: Any, key: str, kind: type) -> Any:
    if not isinstance(saved, Mapping) or key not in saved:
        raise InputError(f"has no {key!r}. Check that the root belongs to this family")
    value = saved[key]
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, kind):
        raise InputError(f"has a {type(value).__name__} as its {key!r}. Record it again")
    return value


def _described(records: dict[Place, Any], saved: Any, id_key: str) -> Snapshot:
    return Snapshot(
        records,
        prompt_id=int(_field(saved, id_key, Integral)),
        prompt=_field(saved, "prompt", str),
        seed=int(_field(saved, "seed", Integral)),
    )


def _read_hy_worldplay(path: Path, wanted: Sequence[Place]) -> Snapshot:
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_arrays(archive, wanted)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise InputError("is cut short or damaged. Copy or record it again") from error
    except (ValueError, TypeError) as error:
        raise InputError(f"has an unusable array ({error}). Record it again") from error


def _read_arrays(archive: zipfile.ZipFile, wanted: Sequence[Place]) -> Snapshot:
    def opened(name: str) -> IO[bytes]:
        if f"{name}.npy" not in archive.namelist():
            raise InputError(f"has no array {name!r}. Record it again")
        return archive.open(f"{name}.npy")

    def array(name: str) -> NDArray[Any]:
        with opened(name) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    stages, chunks, steps = array("stages").astype(str), array("chunks"), array("steps")
    if stages.ndim != 1 or not stages.shape == chunks.shape == steps.shape:
        raise InputError("has stages, chunks and steps of different lengths. Record it again")
    places = {(f"block_{place.layer}", place.chunk, place.step): place for place in wanted}
    labels = zip(stages.tolist(), chunks.tolist(), steps.tolist(), strict=True)
    kept = {row: places[label] for row, label in enumerate(labels) if label in places}
    with opened("features") as file:
        rows = _read_rows(file, list(kept), total=len(stages))
    records: dict[Place, NDArray[Any]] = {}
    for place, row in zip(kept.values(), rows, strict=True):
        if place in records and not np.array_equal(records[place], row, equal_nan=True):
            raise InputError(f"has two different rows for {place}. Record it again")
        records[place] = row
    timesteps, coords = array("timesteps"), array("coords")
    if coords.ndim != 2 or coords.shape[1] != 3:
        raise InputError(f"has coords of shape {list(coords.shape)}, not [tokens, 3]")
    return Snapshot(records, timesteps=timesteps.astype(np.float32), coords=coords.astype(np.int64))


def _read_rows(file: IO[bytes], kept: list[int], total: int) -> NDArray[Any]:
    """Some rows of a `.npy` stream, in one pass that never holds the others."""
    npy = np.lib.format
    old = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(file)
    if shape[:1] != (total,):
        raise InputError(f"has features of shape {list(shape)} for {total} stages. Record it again")
    if by_column:
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)[kept]
    rows = np.empty((len(kept), *shape[1:]), dtype)
    slots = {row: slot for slot, row in enumerate(kept)}
    for row in range(total):  # to the end, where zipfile checks the CRC
        data = file.read(math.prod(shape[1:]) * dtype.itemsize)
        if row in slots:
            rows[slots[row]] = np.frombuffer(data, dtype).reshape(shape[1:])
    return rows


READERS: dict[Layout, Callable[[Path, Sequence[Place]], Snapshot]] = {
    "self_forcing": _read_self_forcing,
    "causal_forcing": _read_causal_forcing,
    "hy_worldplay": _read_hy_worldplay,
}
