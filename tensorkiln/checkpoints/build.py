"""Build: write the planned folder, one tensor at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash

from tensorkiln.checkpoints.export import json_file
from tensorkiln.checkpoints.plan import ReleasePlan
from tensorkiln.checkpoints.readers.tensors import read_tensor
from tensorkiln.core.files.headers import DTYPES
from tensorkiln.core.progress import Advance, progress


def build(plan: ReleasePlan, folder: Path) -> dict[str, dict[str, Any]]:
    """Returns the size and checksum of each file."""
    small = dict(plan.files)
    if len(plan.shards) > 1:
        index = {
            "metadata": {"total_size": sum(plan.sizes.values())},
            "weight_map": {name: file for file, names in plan.shards.items() for name in names},
        }
        small[f"{plan.stem}.safetensors.index.json"] = json_file(index)
    files = {name: _write(folder / name, [content]) for name, content in small.items()}
    with progress("Converting", len(plan.sizes), "tensors") as advance:
        for file, names in plan.shards.items():
            files[file] = _write(folder / file, _safetensors(plan, names, advance))
    return dict(sorted(files.items()))


def _write(path: Path, parts: Iterable[bytes | memoryview]) -> dict[str, Any]:
    digest = xxhash.xxh3_128()
    with path.open("xb") as file:
        for part in parts:
            digest.update(part)
            file.write(part)
            del part  # or it would stay in memory beside the next
        return {"bytes": file.tell(), "xxh3_128": digest.hexdigest()}


def _safetensors(
    plan: ReleasePlan, names: list[str], advance: Advance
) -> Iterator[bytes | memoryview]:
    """The parts of one file. The library's writer would need all of its tensors at once."""
    # With the widest elements first, every tensor is aligned.
    names = sorted(names, key=lambda name: -DTYPES[plan.dtype_of(name)].item_bytes)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name in names:
        header[name] = {
            "dtype": DTYPES[plan.dtype_of(name)].code,
            "shape": plan.tensors[name].shape,
            "data_offsets": [start, start + plan.sizes[name]],
        }
        start += plan.sizes[name]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text

    for name in names:
        yield _as_bytes(read_tensor(plan.tensors[name], plan.dtype_of(name)))
        advance(1)


def _as_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data
