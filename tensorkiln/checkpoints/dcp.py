"""The index of a torch distributed checkpoint (DCP), read without torch.

`.metadata` says, for every piece of every tensor, which bytes of which rank's file hold it.
"""

import math
import operator
import pickle
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import xxhash

from tensorkiln.checkpoints.sources import Sources
from tensorkiln.core.errors import InputError
from tensorkiln.core.formats import require_known_format
from tensorkiln.core.wording import listing

METADATA = ".metadata"
_NEWEST_MAJOR_VERSION = 1
_READ_BYTES = 1 << 20

Shape = tuple[int, ...]


class NotWholeError(InputError):
    """A rank file is missing or short: the checkpoint is being copied or pruned, or is damaged."""


@dataclass(frozen=True)
class Chunk:
    """A box within a tensor, and the byte range where one rank put it with `torch.save`."""

    corner: Shape
    shape: Shape
    file: Path
    offset: int
    length: int


@dataclass(frozen=True)
class StoredTensor:
    key: str
    path: tuple[str, ...]
    """Where it stood in the nested state dict; `key` is this, joined by dots."""
    dtype: str
    shape: Shape
    chunks: tuple[Chunk, ...]


class _Record:
    """Stands in for each of torch's metadata classes: it keeps their fields and runs nothing."""

    def __setstate__(self, state: Any) -> None:
        self.__dict__.update(state if isinstance(state, dict) else {"dtype": state[0]})


def _ignored(*_: object) -> None:
    return None


_METADATA_MODULE = "torch.distributed.checkpoint.metadata"
_ALLOWED: dict[tuple[str, str], object] = {
    (_METADATA_MODULE, "Metadata"): _Record,
    (_METADATA_MODULE, "MetadataIndex"): _Record,
    (_METADATA_MODULE, "StorageMeta"): _Record,
    (_METADATA_MODULE, "TensorProperties"): _Record,
    (_METADATA_MODULE, "TensorStorageMetadata"): _Record,
    (_METADATA_MODULE, "ChunkStorageMetadata"): _Record,
    (_METADATA_MODULE, "BytesStorageMetadata"): _Record,
    (_METADATA_MODULE, "_MEM_FORMAT_ENCODING"): _ignored,
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"): _Record,
    ("torch", "Size"): tuple,
    ("torch.serialization", "_get_layout"): _ignored,
    ("pathlib", "PosixPath"): _ignored,
    ("pathlib._local", "PosixPath"): _ignored,
}
_DTYPE_NAME = re.compile(r"bool|(b?float|u?int|complex)\d\w*")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and _DTYPE_NAME.fullmatch(name):
            return name
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed")
        return _ALLOWED[module, name]


def read_index(folder: Path, sources: Sources) -> dict[str, StoredTensor]:
    """Every tensor of a checkpoint whose rank files are all there and long enough."""
    path = sources.watch(folder / METADATA)
    try:
        with path.open("rb") as file:
            metadata = _Unpickler(file).load()
        major = int((getattr(metadata, "version", None) or "1").partition(".")[0])
        require_known_format(path, major, _NEWEST_MAJOR_VERSION)
        tensors, file_sizes = _tensors(folder, metadata), _file_sizes(folder, metadata)
    except (InputError, OSError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"{path} is not usable DCP metadata: {error}. Restore it, or choose another checkpoint."
        ) from error

    problems = []
    for rank_file, needed in sorted(file_sizes.items()):
        if not rank_file.is_file():
            problems.append(f"{rank_file.name} is missing")
        elif (size := sources.watch(rank_file).stat().st_size) < needed:
            problems.append(f"{rank_file.name} is cut short: {size:,} of {needed:,} bytes")
    if problems:
        headline = f"{folder} is not whole. Copy it again, or choose another checkpoint:"
        raise NotWholeError(listing(headline, problems))
    return tensors


def _file_sizes(folder: Path, metadata: Any) -> dict[Path, int]:
    sizes: dict[str, int] = {}
    for place in metadata.storage_data.values():
        name = place.relative_path
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"it names a file outside the checkpoint, {name!r}")
        if getattr(place, "transform_descriptors", None):
            raise ValueError(f"it was saved with the extensions {place.transform_descriptors}")
        sizes[name] = max(sizes.get(name, 0), place.offset + place.length)
    return {folder / name: size for name, size in sizes.items()}


def _tensors(folder: Path, metadata: Any) -> dict[str, StoredTensor]:
    places = {
        (index.fqn, getattr(index, "offset", None)): place
        for index, place in metadata.storage_data.items()
    }
    files = {name: folder / name for name in {place.relative_path for place in places.values()}}
    tensors = {}
    for key, entry in metadata.state_dict_metadata.items():
        if not hasattr(entry, "chunks"):  # a pickled Python object, such as a learning rate
            continue
        chunks = []
        for box in sorted(entry.chunks, key=lambda box: box.offsets):
            if 0 not in box.sizes:  # with more ranks than rows, some ranks hold nothing
                place = places[key, box.offsets]
                file = files[place.relative_path]
                chunks.append(Chunk(box.offsets, box.sizes, file, place.offset, place.length))
        path = tuple(map(str, (metadata.planner_data or {}).get(key, [key])))
        shape = tuple(map(operator.index, entry.size))
        tensors[key] = StoredTensor(key, path, str(entry.properties.dtype), shape, tuple(chunks))
    return tensors


def covers_exactly(shape: Shape, boxes: Iterable[tuple[Shape, Shape]]) -> bool:
    """Whether the boxes (corner, shape) fill `shape` with no gap and no overlap.

    Count each box's vertices with alternating signs: where boxes meet, their vertices cancel, and
    only an exact cover leaves those of the whole. Comparing pairs would be too slow for many ranks.
    """
    vertices: Counter[Shape] = Counter()
    whole = ((0,) * len(shape), shape)
    for weight, (corner, size) in [(-1, whole), *((1, box) for box in boxes)]:
        ends = [((start, 1), (start + n, -1)) for start, n in zip(corner, size, strict=False)]
        for vertex in product(*ends):
            sign = math.prod(sign for _, sign in vertex)
            vertices[tuple(position for position, _ in vertex)] += weight * sign
    return not any(vertices.values())


def digest_tensors(tensors: Sequence[StoredTensor]) -> str:
    """A digest of these tensors' bytes. The rest of the checkpoint is not read."""
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(_READ_BYTES))
    for tensor in tensors:
        for chunk in tensor.chunks:
            digest.update(repr((tensor.key, chunk.corner)).encode())
            with chunk.file.open("rb", buffering=0) as file:
                file.seek(chunk.offset)
                left = chunk.length
                while count := file.readinto(buffer[:left]):
                    digest.update(buffer[:count])
                    left -= count
    return digest.hexdigest()
