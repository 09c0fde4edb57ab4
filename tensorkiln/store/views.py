"""How a reader finds a row: in a mapped catalogue, or through a bare `index.json`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorkiln.core.errors import InputError, KilnError, some
from tensorkiln.core.locks import try_lock
from tensorkiln.core.progress import log
from tensorkiln.store.catalogue import LOOKUPS, Catalogue, lookup_hash, read_catalogue
from tensorkiln.store.folder import Folder
from tensorkiln.store.rows import values
from tensorkiln.store.shards import Header, read_header

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


class Entry(NamedTuple):
    id: str
    file: str
    offset: int
    bytes: int
    dtype: str
    shape: tuple[int, ...]
    checksum: int | None


class OpenFile:
    """Closed when the last reference goes, so never under a thread that is still reading."""

    descriptor = -1

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)

    def __del__(self, close: Any = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class CatalogueView:
    def __init__(self, catalogue: Catalogue, pin: OpenFile) -> None:
        self.version: str | None = catalogue.version
        self._pin, self._layout, self._rows = pin, catalogue.layout, catalogue.rows
        self._texts = {name: self._rows[name].chunk(0) for name in ("id", "source", "file", "info")}
        self._lookups = {
            name: (self._array(f"{name}_hash", np.uint64), self._array(f"{name}_row", np.int64))
            for name in LOOKUPS
        }
        self._lengths = self._array("length", np.int64)
        self._offsets = self._array("offset", np.int64)
        self._checksums = self._array("checksum", np.uint64)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[str]:
        return values(self._rows["id"])

    def __contains__(self, id: str) -> bool:
        try:
            self._find("id", id)
        except KeyError:
            return False
        return True

    def entry(self, id: str) -> Entry:
        row, layout = self._find("id", id), self._layout
        length = self._lengths.item(row)
        return Entry(
            id,
            self._texts["file"][row].as_py(),
            self._offsets.item(row),
            length * layout.token_bytes,
            layout.dtype,
            layout.shape(length),
            self._checksums.item(row),
        )

    def id_of(self, text: str) -> str:
        return str(self._texts["id"][self._find("source", text)].as_py())

    def facts(self, id: str) -> tuple[int, str | None, str | None]:
        row, texts = self._find("id", id), self._texts
        return self._lengths.item(row), texts["source"][row].as_py(), texts["info"][row].as_py()

    def _array(self, name: str, dtype: type[np.integer[Any]]) -> NDArray[Any]:
        return np.frombuffer(self._rows[name].chunk(0).buffers()[1], dtype, len(self._rows))

    def _find(self, column: str, text: str) -> int:
        (hashes, rows), wanted = self._lookups[column], lookup_hash(text)
        at = int(hashes.searchsorted(np.uint64(wanted)))
        while at < len(hashes) and hashes.item(at) == wanted:
            if self._texts[column][rows.item(at)].as_py() == text:
                return int(rows.item(at))
            at += 1
        raise KeyError(text)


class IndexView:
    version: str | None = None

    def __init__(self, folder: Folder, index: dict[str, str]) -> None:
        self._root, self._index = folder.root, index
        self._header = lru_cache(maxsize=256)(self._read_header)

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __contains__(self, id: str) -> bool:
        return id in self._index

    def entry(self, id: str) -> Entry:
        name = self._index[id]
        header = self._header(name)
        if id not in header.tensors:
            raise KilnError(f"{self._root / name} lacks {id!r}. Restore it, or encode it again.")
        tensor = header.tensors[id]
        start, end = tensor["data_offsets"]
        dtype, shape = _DTYPES[tensor["dtype"]], tuple(tensor["shape"])
        return Entry(id, name, header.offset(id), end - start, dtype, shape, None)

    def id_of(self, text: str) -> str:
        raise KilnError(
            f"{self._root} has no catalogue, and so no prompt texts. Run `tensorkiln embed` on "
            "it, or `tensorkiln cache adopt` if tensorkiln did not make it."
        )

    def facts(self, id: str) -> tuple[int, str | None, str | None]:
        shape = self.entry(id).shape
        return shape[0] if len(shape) > 1 else 1, None, None

    def _read_header(self, name: str) -> Header:
        header = read_header(self._root / name)
        if header is None:
            raise KilnError(
                f"{self._root / name} is missing or damaged. Restore it, or encode it again."
            )
        return header


def open_view(folder: Folder, version: str | None) -> CatalogueView | IndexView:
    head = folder.record("head")
    if version is not None:
        tags = folder.record("tags").get("tags", {})
        if view := _pinned(folder, tags.get(version, version)):
            return view
        names = some([*tags, *folder.versions()], 20) or "none"
        raise InputError(f"{folder.root} has no version {version!r}. It has: {names}.")
    if head and (view := _pinned(folder, head["version"])):
        return view
    if head != folder.record("head"):  # published and collected just now
        return open_view(folder, None)
    index = folder.read_index()
    if index is None:
        raise InputError(
            f"{folder.root} holds no published cache. Check the path, or run the command that "
            "makes it: that also restores a lost catalogue."
        )
    if head:
        log.warning("%s has lost its catalogue: run `tensorkiln cache repair`.", folder.root)
    return IndexView(folder, index)


def _pinned(folder: Folder, version: str) -> CatalogueView | None:
    """The version, with a shared lock on its catalogue that keeps gc away."""
    if not re.fullmatch(r"[0-9a-f]+", version):
        return None
    try:
        pin = OpenFile(folder.catalogue(version))
    except (FileNotFoundError, NotADirectoryError):
        return None
    with suppress(OSError):  # some file systems have no locks
        if not try_lock(pin.descriptor, shared=True):
            return None  # gc is deleting it
    catalogue = read_catalogue(folder, version)
    return CatalogueView(catalogue, pin) if catalogue else None
