"""`Cache`: one version of an embedding cache, for a trainer."""

from __future__ import annotations

import json
import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from tensorkiln.core.errors import KilnError
from tensorkiln.store.folder import Folder
from tensorkiln.store.rows import checksum
from tensorkiln.store.shards import as_tensor, read_bytes
from tensorkiln.store.views import Entry, OpenFile, open_view

MAX_OPEN_FILES = 128


class Cache:
    """Tensors by id. It needs no write access, and never moves to a newer version by itself.

    `version` is a version's name or a tag; the default is the current one. With `verify`, each
    read is held against its checksum.
    """

    def __init__(
        self, path: str | os.PathLike[str], version: str | None = None, *, verify: bool = False
    ) -> None:
        self._root, self._verify = Path(path).absolute(), verify
        self._view = open_view(Folder(self._root), version)
        if verify and self.version is None:
            raise KilnError(
                f"{self._root} has no catalogue, and so no checksums. Run `tensorkiln cache adopt`."
            )
        self._files = _OpenFiles(self._root)

    @property
    def version(self) -> str | None:
        """None for a folder that has only `index.json` and shards."""
        return self._view.version

    def __len__(self) -> int:
        return len(self._view)

    def __iter__(self) -> Iterator[str]:
        return iter(self._view)

    def __contains__(self, id: object) -> bool:
        return isinstance(id, str | int) and str(id) in self._view

    def __repr__(self) -> str:
        return f"Cache({str(self._root)!r}, version={self.version!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self._root, "version": self.version, "verify": self._verify}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Cache.__init__(self, **state)

    def get(self, id: str | int) -> torch.Tensor:
        """The tensor of this id; KeyError if it has none."""
        return self._read(self._view.entry(str(id)))

    __getitem__ = get

    def by_prompt(self, text: str) -> torch.Tensor:
        """The tensor of exactly this text; KeyError if no id has it."""
        return self.get(self._view.id_of(text))

    def info(self, id: str | int) -> dict[str, Any]:
        """The id's `tokens` and `source`, and what its pipeline noted. It reads no tensor."""
        length, source, info = self._view.facts(str(id))
        return {"tokens": length, "source": source, **json.loads(info or "{}")}

    def batch(self, ids: Iterable[str | int]) -> tuple[torch.Tensor, torch.Tensor]:
        """`[batch, longest, width]` padded with zeros on the right, and its boolean mask."""
        tensors = [self.get(id) for id in ids]
        if not tensors:
            raise ValueError("A batch needs at least one id.")
        padded = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)
        lengths = torch.tensor([len(tensor) for tensor in tensors])
        return padded, torch.arange(padded.shape[1]) < lengths[:, None]

    def _read(self, entry: Entry) -> torch.Tensor:
        try:
            file = self._files.open(entry.file)
        except FileNotFoundError:
            raise self._damaged(entry, "is missing") from None
        data = read_bytes(file.descriptor, entry.offset, entry.bytes)
        if data is None:
            self._files.forget(entry.file)
            raise self._damaged(entry, "is cut short")
        if self._verify and checksum(data) != entry.checksum:
            self._files.forget(entry.file)
            raise self._damaged(entry, "fails its checksum")
        return as_tensor(data, entry.dtype, entry.shape)

    def _damaged(self, entry: Entry, how: str) -> KilnError:
        return KilnError(
            f"{self._root / entry.file} {how}, so {entry.id!r} cannot be read. "
            "Run `tensorkiln cache repair` on the folder, then open the cache again."
        )


class _OpenFiles:
    """The most recently used shards. Reads name their offset, so forks and threads share them."""

    def __init__(self, root: Path) -> None:
        self._root = str(root)
        self._files: OrderedDict[str, OpenFile] = OrderedDict()

    def open(self, name: str) -> OpenFile:
        file = self._files.pop(name, None) or OpenFile(f"{self._root}/{name}")
        self._files[name] = file
        if len(self._files) > MAX_OPEN_FILES:
            self._files.popitem(last=False)
        return file

    def forget(self, name: str) -> None:
        self._files.pop(name, None)
