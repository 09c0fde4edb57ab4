"""The `.npz` snapshots of HY-WorldPlay, read in one pass."""

import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tensorkiln.core.errors import InputError
from tensorkiln.probes.snapshots.snapshot import Place, Snapshot


def read_npz(path: Path, wanted: Sequence[Place]) -> Snapshot:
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
    if not (np.isfinite(timesteps).all() and np.isfinite(coords).all()):
        raise InputError("has a NaN or an infinity in its timesteps or coords. Record it again")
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
