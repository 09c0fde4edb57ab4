"""Files of whole tensors: a full state dict, a peft adapter, or a base model."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorkiln.checkpoints.readers.archive import (
    SavedTensor,
    expecting,
    read_archives,
    require_tensor,
)
from tensorkiln.checkpoints.readers.stored import Chunk, Index, StoredTensor, not_whole
from tensorkiln.checkpoints.sources import SourceFiles, misnamed, names_in
from tensorkiln.core.files.headers import ALL_DTYPES, read_header

FILES = (
    *("pytorch_model_fsdp.bin", "adapter_model.safetensors", "adapter_model.bin"),
    "checkpoint.pt",
)
_DTYPES = {stored.code: name for name, stored in ALL_DTYPES.items()}


def read_index(folder: Path, sources: SourceFiles) -> Index:
    names = names_in(folder)
    return read_file(folder / next((name for name in FILES if name in names), FILES[0]), sources)


def read_model(folder: Path, sources: SourceFiles) -> Index:
    """The weights that `save_pretrained` wrote there, if any."""
    stems = ("model.safetensors", "diffusion_pytorch_model.safetensors")
    path = sources.first(folder / f"{stem}{end}" for stem in stems for end in ("", ".index.json"))
    if path is None or path.suffix != ".json":
        return read_file(path, sources) if path else {}
    with expecting(path, "save_pretrained"):
        files = [
            folder / name for name in sorted({*sources.read_mapping(path)["weight_map"].values()})
        ]
    return {name: one for file in files for name, one in read_file(file, sources).items()}


def read_file(path: Path, sources: SourceFiles) -> Index:
    if path.suffix == ".safetensors":
        return _safetensors(path, sources)
    [state] = read_archives(path.parent, [path.name], sources)
    return {stored.key: stored for stored in _nested(path, state, ())}


def _nested(file: Path, value: Any, path: tuple[str, ...]) -> Iterator[StoredTensor]:
    if isinstance(value, dict | list | tuple):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _nested(file, inner, (*path, str(key)))
    elif isinstance(value, SavedTensor):
        yield value.whole(*path or ("tensor",))
    else:
        require_tensor(file, ".".join(path), value)


def _safetensors(path: Path, sources: SourceFiles) -> Index:
    if not path.is_file():
        raise not_whole(path.parent, [f"{path.name} is missing"])
    header, index = read_header(sources.watch(path)), {}
    try:
        if header is None or header.file_bytes != path.stat().st_size:
            raise ValueError
        for name, entry in header.tensors.items():
            dtype, shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            length = math.prod(shape) * ALL_DTYPES[dtype].item_bytes
            chunk = Chunk((0,) * len(shape), shape, path, header.offset(name), length, strides)
            index[name] = StoredTensor(name, (name,), dtype, shape, (chunk,) if length else ())
    except (ValueError, LookupError, TypeError):
        other = path.stat().st_size and misnamed(path, "a safetensors file")
        raise not_whole(path.parent, [other or f"{path.name} is cut short or damaged"]) from None
    return index
