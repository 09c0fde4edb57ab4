"""`Cache`: one version of an embedding cache, for a trainer."""

from __future__ import annotations

import json
import os
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorkiln.core.errors import KilnError
from tensorkiln.store.catalogue import lookup_hash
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
        self._view = open_view(Folder(self._root), version, verify=verify)
        if verify and self.version is None:
            raise KilnError(
                f"{self._root} has no sound catalogue, and so no checksums. Run `tensorkiln cache "
                "repair`, or `tensorkiln cache adopt` if tensorkiln did not make it."
            )
        self._files = _OpenFiles(self._root)

    @property
    def version(self) -> str | None:
        """None for a folder that has only `index.json` and shards."""
        return self._view.version

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Each id's tokens, in the order of iteration. Read-only, and it reads no tensor."""
        return self._view.lengths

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

    def __getitem__(self, id: str | int) -> torch.Tensor:
        try:
            return self.get(id)
        except KeyError as error:
            if isinstance(id, int):
                error.add_note(
                    "A Cache is indexed by id, not by position. To load batches, use "
                    "DataLoader(list(cache), batch_size=N, collate_fn=cache.batch)."
                )
            raise

    def by_prompt(self, text: str) -> torch.Tensor:
        """The tensor of exactly this text; KeyError if no id has it."""
        return self.get(self._view.id_of(text))

    def info(self, id: str | int) -> dict[str, Any]:
        """The id's `tokens` and `source`, and what its pipeline noted. It reads no tensor."""
        length, source, info = self._view.facts(str(id))
        return {"tokens": length, "source": source, **json.loads(info or "{}")}

    def variants(self, id: str | int) -> list[str]:
        """The ids `<id>#<k>` in the order of k. An id that has none is its own only variant."""
        rows, id_at, prefix = range(len(self)), self._view.id_at, f"{id}#"
        first, end = (bisect_left(rows, prefix + edge, key=id_at) for edge in "0:")
        found = [name for name in map(id_at, rows[first:end]) if name[len(prefix) :].isdecimal()]
        if not found and id not in self:
            raise KeyError(str(id))
        return sorted(found, key=lambda name: int(name[len(prefix) :])) or [str(id)]

    def batch(
        self,
        ids: Iterable[str | int],
        *,
        pad_to: int | None = None,
        dropout: float = 0.0,
        seed: int | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`[batch, longest or pad_to, width]` padded with zeros on the right, and its boolean mask.

        `dropout` is each id's chance of getting the empty prompt instead. With a `seed`, the choice
        depends on seed and id alone, so all caches, ranks and workers agree on it.
        """
        names = [str(id) for id in ids]
        if not names or isinstance(ids, str):
            raise ValueError("A batch needs a list of at least one id.")
        if dropout:
            names = self._after_dropout(names, dropout, seed)
        tensors = [self.get(name) for name in names]
        if tensors[0].ndim == 1:  # pooled, so there is nothing to pad
            return torch.stack(tensors), torch.ones(len(tensors), dtype=torch.bool)
        lengths = [len(tensor) for tensor in tensors]
        longest = max(lengths)
        if pad_to is not None and longest > pad_to:
            raise ValueError(
                f"{names[lengths.index(longest)]!r} has {longest} tokens, and pad_to is {pad_to}. "
                "Raise pad_to, or make the cache with a lower --max-length."
            )
        padded = tensors[0].new_zeros(len(tensors), pad_to or longest, *tensors[0].shape[1:])
        for row, tensor in zip(padded, tensors, strict=True):
            row[: len(tensor)] = tensor
        return padded, torch.arange(padded.shape[1]) < torch.tensor(lengths)[:, None]

    def _after_dropout(self, ids: list[str], chance: float, seed: int | None) -> list[str]:
        if not 0 <= chance <= 1 or "" not in self:
            raise ValueError("dropout must be from 0 to 1, and needs a cache of prompts.")
        for id in ids:
            self._view.row_of(id)  # a wrong id is an error whether it is dropped or not
        if seed is None:
            draws = torch.rand(len(ids)).tolist()
        else:
            draws = [lookup_hash(f"{seed} {id}") / 2**64 for id in ids]
        return ["" if draw < chance else id for id, draw in zip(ids, draws, strict=True)]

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
        file = self._files.pop(name, None) or OpenFile(os.open(f"{self._root}/{name}", os.O_RDONLY))
        self._files[name] = file
        if len(self._files) > MAX_OPEN_FILES:
            self._files.popitem(last=False)
        return file

    def forget(self, name: str) -> None:
        self._files.pop(name, None)
