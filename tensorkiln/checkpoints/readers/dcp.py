"""The index of a torch distributed checkpoint (DCP), read without torch.

`.metadata` says, for every piece of every tensor, which bytes of which rank's file hold it.
"""

import operator
import pickle
from pathlib import Path
from typing import Any

from tensorkiln.checkpoints.readers.stored import DTYPE_NAME, Chunk, Index, StoredTensor, not_whole
from tensorkiln.checkpoints.sources import SourceFiles, misnamed
from tensorkiln.core.errors import InputError
from tensorkiln.core.formats import require_known_format

METADATA = ".metadata"
_NEWEST_MAJOR_VERSION = 1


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
    ("builtins", "getattr"): _ignored,  # how Python 3.11.2 pickles a member of that enum
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"): _Record,
    ("torch", "Size"): tuple,
    ("torch.serialization", "_get_layout"): _ignored,
    ("pathlib", "PosixPath"): _ignored,
    ("pathlib._local", "PosixPath"): _ignored,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and DTYPE_NAME.fullmatch(name):
            return name
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed")
        return _ALLOWED[module, name]


def why_unsaved(folder: Path, names: list[str]) -> str | None:
    """A trainer writes the metadata last."""
    if METADATA in names:
        return None
    if any(name.endswith(METADATA) and name.startswith("__") for name in names):
        return (
            "it was saved with use_collectives=False, so no file describes all ranks' pieces. "
            "Save it with collectives."
        )
    return (
        f"it has no {METADATA}, so it is still being saved, or a copy left out hidden files. "
        "Wait for it, or copy it again."
    )


def read_index(folder: Path, sources: SourceFiles) -> Index:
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
        fault = (
            f"{path} is not usable DCP metadata: {error}. Restore it, or choose another checkpoint."
        )
        raise InputError(misnamed(path, "a pickle") or fault) from error

    problems = []
    for rank_file, needed in sorted(file_sizes.items()):
        if not rank_file.is_file():
            problems.append(f"{rank_file.name} is missing")
        elif (size := sources.watch(rank_file).stat().st_size) < needed:
            short = f"{rank_file.name} is cut short: {size:,} of {needed:,} bytes"
            problems.append((size and misnamed(rank_file, "a zip archive")) or short)
    if problems:
        raise not_whole(folder, problems)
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


def _tensors(folder: Path, metadata: Any) -> Index:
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
