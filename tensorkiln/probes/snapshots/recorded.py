"""The recorder's file: safetensors whose header says what they are, with a digest of each."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.headers import DTYPES, read_header
from tensorkiln.core.files.records import Json, sealed, unsealed
from tensorkiln.core.wording import some
from tensorkiln.probes.snapshots.snapshot import Contents, Place, Snapshot

FORMAT = 1
_METADATA_KEY = "tensorkiln_snapshot"
_DAMAGED = "is cut short or damaged. Copy it again, or delete it and record it again"


@dataclass(frozen=True)
class Recorded:
    chunks: list[int]
    steps: list[int]
    records: dict[str, list[torch.Tensor]]
    """Each layer's `[tokens, width]` matrices, by chunk and then step."""
    positions: dict[str, torch.Tensor]
    timesteps: torch.Tensor | None
    coords: torch.Tensor | None


def write_recorded(path: Path, about: Json, recorded: Recorded) -> Json:
    """Write the file, and return its description.

    The readers' install has no safetensors library, which would also need each layer stacked.
    """
    moments = [len(recorded.chunks), len(recorded.steps)]
    tensors = {
        f"features/{layer}": ([*moments, *parts[0].shape], parts)
        for layer, parts in recorded.records.items()
    }
    small = {f"positions/{layer}": one for layer, one in recorded.positions.items()}
    for name, one in {**small, "timesteps": recorded.timesteps, "coords": recorded.coords}.items():
        if one is not None:
            tensors[name] = (list(one.shape), [one])
    digests = {name: _digest(*tensor) for name, tensor in tensors.items()}
    description = about | {"chunks": recorded.chunks, "steps": recorded.steps, "digests": digests}

    header: Json = {"__metadata__": {_METADATA_KEY: sealed(description, FORMAT).decode().strip()}}
    # The widest type first, so that each tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda pair: -pair[1][1][0].element_size())
    end = 0
    for name, (shape, parts) in ordered:
        start, end = end, end + sum(part.nbytes for part in parts)
        header[name] = {"dtype": _code(parts[0]), "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.writelines(_bytes(part) for _, (_, parts) in ordered for part in parts)
    return description


def read_description(path: Path) -> Json:
    """Its errors continue a sentence that starts with the path."""
    header = read_header(path)
    if header is None or not isinstance(header.metadata, dict):
        raise InputError(_DAMAGED)
    if not isinstance(text := header.metadata.get(_METADATA_KEY), str):
        raise InputError("was not written by tensorkiln's Recorder. Move it out of the folder")
    try:
        description = unsealed(text.encode(errors="replace"), path, FORMAT)
    except InputError as error:  # from the future
        raise InputError(str(error).removeprefix(f"{path} ").rstrip(".")) from None
    if not description:
        raise InputError(_DAMAGED)
    return description


def read_recorded(path: Path) -> Snapshot:
    from safetensors import SafetensorError, safe_open

    about = read_description(path)
    try:
        # Not mapped: a mapped file that someone copies over would kill the process.
        with safe_open(path, "pt", backend="pread") as file:
            tensors = {name: file.get_tensor(name) for name in about["digests"]}
            added = sorted(set(file.keys()) - tensors.keys())
    except SafetensorError as error:
        raise InputError(_DAMAGED) from error
    for name, tensor in tensors.items():
        if _digest(list(tensor.shape), [tensor]) != about["digests"][name]:
            raise InputError(_DAMAGED)
    if added:
        raise InputError(
            f"holds {some(added)}, which the Recorder did not write and a dataset would lack. "
            "Keep your own tensors in another file, and record this one again"
        )

    layers, chunks, steps = about["options"]["layers"], about["chunks"], about["steps"]
    records = {
        Place(layer, chunk, step): record
        for layer in layers
        for chunk, by_step in zip(chunks, tensors[f"features/{layer}"], strict=True)
        for step, record in zip(steps, by_step, strict=True)
    }
    positions = {layer: tensors[f"positions/{layer}"].numpy().copy() for layer in layers}
    return Snapshot(
        records,
        prompt_id=about["prompt_id"],
        prompt=about["prompt"],
        seed=about["seed"],
        timesteps=tensors["timesteps"].numpy() if "timesteps" in tensors else None,
        coords=tensors["coords"].numpy().copy() if "coords" in tensors else None,
        contents=Contents(chunks, steps, positions, about["options"]),
    )


def _code(tensor: torch.Tensor) -> str:
    return DTYPES[str(tensor.dtype).removeprefix("torch.")].code


def _bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def _digest(shape: list[int], parts: Sequence[torch.Tensor]) -> str:
    digest = xxhash.xxh3_128(f"{parts[0].dtype} {shape}".encode())
    for part in parts:
        digest.update(_bytes(part))
    return digest.hexdigest()
