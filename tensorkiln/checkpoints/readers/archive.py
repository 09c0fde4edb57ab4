"""What a `torch.save` file holds, read without torch and without reading its tensors.

The file is a zip archive of one pickle and the tensors' bare values. The pickle gets only what
the allow-list has. For any other name it gets a placeholder, so nothing is imported or run.
"""

import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from tensorkiln.checkpoints.readers.stored import DTYPE_NAME, Chunk, Shape, StoredTensor, not_whole
from tensorkiln.checkpoints.sources import SourceFiles, misnamed
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.headers import ALL_DTYPES

_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "BFloat16": "bfloat16",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "Untyped": "uint8",
}
_LOCAL_HEADER = struct.Struct("<26x2H")


class Placeholder:
    """Stands for an object whose class is not on the allow-list, and keeps its fields."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Placeholder":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __call__(self, *arguments: Any) -> "Placeholder":
        return Placeholder(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def extend(self, values: object) -> None:
        pass


@dataclass(frozen=True)
class SavedTensor:
    file: Path
    member: str
    offset: int
    dtype: str
    shape: Shape
    strides: Shape

    @property
    def length(self) -> int:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (last + 1) * ALL_DTYPES[self.dtype].item_bytes

    def at(self, corner: Shape) -> Chunk:
        return Chunk(
            corner, self.shape, self.file, self.offset, self.length, self.strides, self.member
        )

    def part(self, start: int, count: int) -> "SavedTensor":
        """Of a vector."""
        skipped = start * self.strides[0] * ALL_DTYPES[self.dtype].item_bytes
        return replace(self, offset=self.offset + skipped, shape=(count,))

    def whole(self, *path: str) -> StoredTensor:
        chunks = () if 0 in self.shape else (self.at((0,) * len(self.shape)),)
        return StoredTensor(".".join(path), path, self.dtype, self.shape, chunks)


@dataclass(frozen=True)
class SavedDTensor:
    local: SavedTensor
    spec: Placeholder


def _tensor(
    storage: SavedTensor, start: int, shape: Shape, strides: Shape, *more: Any
) -> SavedTensor:
    dtype = next((one for one in more if isinstance(one, str)), storage.dtype)
    offset = storage.offset + start * ALL_DTYPES[dtype].item_bytes
    view = replace(storage, offset=offset, dtype=dtype, shape=tuple(shape), strides=tuple(strides))
    if start < 0 or (view.length and offset + view.length > storage.offset + storage.length):
        raise pickle.UnpicklingError(f"a tensor lies outside {storage.member}")
    return view


def _subclass(rebuild: Any, kind: Any, arguments: tuple[Any, ...], state: Any) -> Any:
    fields = state[1] if isinstance(state, tuple) else state
    if kind.__name__ == "DTensor":
        return SavedDTensor(fields["_local_tensor"], fields["_spec"])
    return rebuild(*arguments) if kind.__name__ in ("Tensor", "Parameter") else kind()


def _first(tensor: Any, *_: Any) -> Any:
    return tensor


_ALLOWED: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch", "Size"): tuple,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_tensor_v3"): _tensor,
    ("torch._utils", "_rebuild_parameter"): _first,
    ("torch._utils", "_rebuild_parameter_with_state"): _first,
    ("torch._tensor", "_rebuild_from_type_v2"): _subclass,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, path: Path, file: IO[bytes], archive: zipfile.ZipFile) -> None:
        self._path, self._file, self._archive = path, file, archive
        self._root = archive.namelist()[0].partition("/")[0]
        order = f"{self._root}/byteorder"
        if order in archive.namelist() and archive.read(order) != b"little":
            raise pickle.UnpicklingError("it was saved on a big-endian machine")
        super().__init__(archive.open(f"{self._root}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and DTYPE_NAME.fullmatch(name):
            return name
        if module in ("torch", "torch.storage") and name.endswith("Storage"):
            return _STORAGES[name.removesuffix("Storage")]
        return _ALLOWED.get((module, name)) or type(name, (Placeholder,), {})

    def persistent_load(self, storage: Any) -> SavedTensor:
        _, dtype, key, *_ = storage
        entry = self._archive.getinfo(f"{self._root}/data/{key}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise pickle.UnpicklingError("it was compressed after it was saved")
        self._file.seek(entry.header_offset)
        skipped = sum(_LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size)))
        offset = entry.header_offset + _LOCAL_HEADER.size + skipped
        count = entry.file_size // ALL_DTYPES[dtype].item_bytes
        return SavedTensor(self._path, entry.filename, offset, dtype, (count,), (1,))


def read_archives(folder: Path, names: list[str], sources: SourceFiles) -> list[Any]:
    """Every file that is missing or cut is named at once."""
    problems = []
    for path in (folder / name for name in names):
        if not path.is_file():
            problems.append(f"{path.name} is missing")
        elif not zipfile.is_zipfile(sources.watch(path)):  # its directory is written last
            other = path.stat().st_size and misnamed(path, "a zip archive")
            problems.append(other or f"{path.name} is cut short, or still being written")
    if problems:
        raise not_whole(folder, problems)
    contents = []
    for path in (folder / name for name in names):
        with expecting(path, "torch.save"), path.open("rb") as file:
            contents.append(_Unpickler(path, file, zipfile.ZipFile(file)).load())
    return contents


@contextmanager
def expecting(path: Path, writer: str) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError, MemoryError):
        raise
    except Exception as error:  # a damaged or foreign pickle can raise nearly anything
        raise InputError(
            f"{path} is not what {writer} writes ({type(error).__name__}: {error}). Copy it again, "
            "or choose another checkpoint."
        ) from error


def require_tensor(path: Path, key: str, value: Any) -> None:
    """Other objects, such as a run's arguments, may lie beside the weights."""
    if isinstance(value, Placeholder | SavedDTensor) and key.endswith(("weight", "bias")):
        raise InputError(
            f"{path}: {key} is a {type(value).__name__.removeprefix('Saved')}, which is not read "
            "here. Save the unquantised model with torch.distributed.checkpoint."
        )
