"""How a reader finds a row: in a mapped catalogue, or through a bare `index.json`."""

from __future__ import annotations

import fcntl
import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.headers import DTYPE_OF_CODE, Header, read_header
from tensorkiln.core.progress import log
from tensorkiln.store.catalogue import LOOKUPS, Catalogue, lookup_hash, read_catalogue
from tensorkiln.store.folder import Folder
from tensorkiln.store.rows import values
from tensorkiln.store.tags import find_version, unknown_version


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

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __del__(self, close: Any = os.close) -> None:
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
        self.lengths = self._array("length", np.int64)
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
        length = self.lengths.item(row)
        return Entry(
            id,
            self._texts["file"][row].as_py(),
            self._offsets.item(row),
            length * layout.token_bytes,
            layout.dtype,
            layout.shape(length),
            self._checksums.item(row),
        )

    def row_of(self, id: str) -> int:
        return self._find("id", id)

    def id_at(self, row: int) -> str:
        return str(self._texts["id"][row].as_py())

    def id_of(self, text: str) -> str:
        return self.id_at(self._find("source", text))

    def shard_numbers(self) -> NDArray[np.int64]:
        """For each row, a number that the rows of its shard share."""
        return np.unique(self._array("unit", np.int64), return_inverse=True)[1]

    def facts(self, id: str) -> tuple[int, str | None, str | None]:
        row, texts = self._find("id", id), self._texts
        return self.lengths.item(row), texts["source"][row].as_py(), texts["info"][row].as_py()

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
        return iter(self._ids)

    @cached_property
    def _ids(self) -> list[str]:
        return sorted(self._index)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        lengths = np.empty(len(self), np.int64)
        for row in np.argsort(self.shard_numbers(), kind="stable"):  # each header once
            lengths[row] = self.facts(self._ids[row])[0]
        lengths.flags.writeable = False
        return lengths

    def row_of(self, id: str) -> int:
        if id not in self._index:
            raise KeyError(id)
        return bisect_left(self._ids, id)

    def id_at(self, row: int) -> str:
        return self._ids[row]

    def shard_numbers(self) -> NDArray[np.int64]:
        numbers = {name: at for at, name in enumerate(sorted(set(self._index.values())))}
        return np.array([numbers[self._index[id]] for id in self._ids], np.int64)

    def __contains__(self, id: str) -> bool:
        return id in self._index

    def entry(self, id: str) -> Entry:
        name = self._index[id]
        header = self._header(name)
        if id not in header.tensors:
            raise KilnError(f"{self._root / name} lacks {id!r}. Restore it, or encode it again.")
        tensor = header.tensors[id]
        start, end = tensor["data_offsets"]
        dtype, shape = DTYPE_OF_CODE[tensor["dtype"]], tuple(tensor["shape"])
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


def open_view(folder: Folder, version: str | None, *, verify: bool) -> CatalogueView | IndexView:
    head = folder.record("head")
    if version is not None:
        if view := _pinned(folder, find_version(folder, version), verify):
            return view
        raise unknown_version(folder, version)
    if head and (view := _pinned(folder, head["version"], verify)):
        return view
    if head != folder.record("head"):  # published and collected just now
        return open_view(folder, None, verify=verify)
    index = folder.read_index()
    if index is None:
        raise InputError(
            f"{folder.root} holds no published cache. Check the path, or run the command that "
            "makes it: that also restores a lost catalogue."
        )
    if head or folder.head.exists():
        log.warning("%s has lost its catalogue: run `tensorkiln cache repair`.", folder.root)
    return IndexView(folder, index)


def pin(folder: Folder, version: str) -> BinaryIO | None:
    """The version's catalogue, with a shared lock that keeps gc away until it is closed."""
    try:
        file = folder.catalogue(version).open("rb", buffering=0)
    except (FileNotFoundError, NotADirectoryError):
        return None
    with suppress(OSError):  # some file systems have no locks
        fcntl.flock(file, fcntl.LOCK_SH)  # gc holds it only for an instant
    return file


def _pinned(folder: Folder, version: str, verify: bool) -> CatalogueView | None:
    if (file := pin(folder, version)) is None:
        return None
    with file:
        catalogue = read_catalogue(folder, version, verify=verify)
        return CatalogueView(catalogue, OpenFile(os.dup(file.fileno()))) if catalogue else None
