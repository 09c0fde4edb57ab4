"""`Cache`: one version of an embedding cache, for a trainer."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files.paths import any_path, local_path
from tensorkiln.core.progress import log
from tensorkiln.core.s3.client import CONNECTIONS
from tensorkiln.storage.copies import LocalCopies
from tensorkiln.store.format.catalogue import Catalogue
from tensorkiln.store.format.folder import HEAD, Folder
from tensorkiln.store.format.rows import TRAINING_SET, Row, TensorType, text_hash
from tensorkiln.store.format.tags import find_version
from tensorkiln.store.format.versions import open_version
from tensorkiln.store.read.bare import BareIndex, Found
from tensorkiln.store.read.bucket import BucketReader
from tensorkiln.store.read.padding import padded
from tensorkiln.store.read.shards import ShardReader

LOCAL_BYTES = 50 * 10**9


class Cache:
    """Tensors by id. It needs no write access, and never moves to a newer version by itself.

    `version` is a version's name or a tag; the default is the current one. Whatever is read is held
    against its checksum, where the cache has them. `verify=True` insists on them, and
    `verify=False` leaves tensors unchecked. What is read from a bucket is kept in `local_dir`, up
    to `local_bytes`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        version: str | None = None,
        *,
        verify: bool | None = None,
        local_dir: str | os.PathLike[str] | None = None,
        local_bytes: int = LOCAL_BYTES,
    ) -> None:
        self._root, self._verify = any_path(path).absolute(), verify
        self._local = {
            "local_dir": local_dir and local_path(local_dir).absolute(),
            "local_bytes": local_bytes,
        }
        folder = reading(self._root, local_dir, local_bytes)
        self._remote = folder.storage.remote
        reader = BucketReader if self._remote else ShardReader
        self._reader = reader(folder, verify=verify is not False)
        self._rows = (
            _current(folder) if version is None else find_version(folder, version, pin=True)
        )
        if not isinstance(self._rows, BareIndex) and self._rows.spec.pipeline == TRAINING_SET:
            raise InputError(f"{self._root} is a training set. Open it with TrainingSet.")
        if verify and self.version is None:
            raise KilnError(
                f"{self._root} has no sound catalogue, and so no checksums. Run `tensorkiln cache "
                "repair`, or `tensorkiln cache adopt` if tensorkiln did not make it."
            )

    @property
    def version(self) -> str | None:
        """None for a folder that has only `index.json` and shards."""
        return None if isinstance(self._rows, BareIndex) else self._rows.version

    @cached_property
    def _columns(self) -> pa.Table:
        return self._rows.columns()

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Each id's tokens, in the order of iteration. Read-only, and it reads no tensor."""
        return self._numbers("length")

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[str]:
        return self._rows.ids()

    def __contains__(self, id: object) -> bool:
        if not isinstance(id, str | int):
            return False
        rows = self._rows
        return str(id) in rows if isinstance(rows, BareIndex) else rows.get(str(id)) is not None

    def __repr__(self) -> str:
        return f"Cache({str(self._root)!r}, version={self.version!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self._root, "version": self.version, "verify": self._verify, **self._local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Cache.__init__(self, **state)

    def get(self, id: str | int) -> torch.Tensor:
        """The main tensor of this id; KeyError if it has none."""
        row, kinds = self._find(id)
        return self._reader.read(row, kinds[0], 0)

    def tensors(self, id: str | int) -> dict[str, torch.Tensor]:
        """All tensors of this id by name, the main one first."""
        row, kinds = self._find(id)
        with self._fetching([id], len(kinds)) as own:
            return {kind.name: own._reader.read(row, kind, at) for at, kind in enumerate(kinds)}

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
        if (id := self._rows.id_of(text)) is None:
            raise KeyError(text)
        return self.get(id)

    def info(self, id: str | int) -> dict[str, Any]:
        """The id's `tokens` and `source`, and what its pipeline noted. It reads no tensor."""
        row, _ = self._find(id)
        source = row.source if row.key else None
        return {"tokens": row.length, "source": source, **json.loads(row.info or "{}")}

    def variants(self, id: str | int) -> list[str]:
        """The ids `<id>#<k>` in the order of k. An id that has none is its own only variant."""
        rows, prefix = self._rows, f"{id}#"
        ids = rows.ids(prefix) if isinstance(rows, BareIndex) else (r.id for r in rows.rows(prefix))
        found = [name for name in ids if re.fullmatch(r"[0-9]\d*", name[len(prefix) :])]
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
        names = _names(ids)
        if dropout:
            names = self._after_dropout(names, dropout, seed)
        with self._fetching(names, 1) as own:
            tensors = [own.get(name) for name in names]
        return padded(tensors, self._find(names[0])[1][0], names, pad_to)

    def collate(
        self, ids: Iterable[str | int], *, pad_to: int | None = None
    ) -> dict[str, torch.Tensor]:
        """All tensors of these ids by name, each padded as by `batch`, and an `attention_mask`.

        It serves as a `DataLoader`'s `collate_fn`, where the dataset is a list of ids.
        """
        names = _names(ids)
        found = [self._find(name) for name in names]
        kinds, batch, masks = found[0][1], {}, []
        with self._fetching(names, len(kinds)) as own:
            for number, kind in enumerate(kinds):
                tensors = [own._reader.read(row, its[number], number) for row, its in found]
                batch[kind.name], mask = padded(tensors, kind, names, pad_to)
                masks.append(mask)
        return batch | {"attention_mask": masks[0]}

    def _after_dropout(self, ids: list[str], chance: float, seed: int | None) -> list[str]:
        if not 0 <= chance <= 1 or "" not in self:
            raise ValueError("dropout must be from 0 to 1, and needs a cache of prompts.")
        for id in ids:
            self._find(id)  # a wrong id is an error whether it is dropped or not
        if seed is None:
            draws = torch.rand(len(ids)).tolist()
        else:
            draws = [text_hash(f"{seed} {id}") / 2**64 for id in ids]
        return ["" if draw < chance else id for id, draw in zip(ids, draws, strict=True)]

    def _numbers(self, name: str) -> NDArray[np.int64]:
        column = self._columns[name].chunk(0)  # pyarrow's own conversion would import pandas
        values = memoryview(column.buffers()[1]).toreadonly()
        return np.frombuffer(values, np.int64, len(column), 8 * column.offset)

    def _find(self, id: str | int) -> Found:
        if isinstance(self._rows, BareIndex):
            return self._rows.find(str(id))
        if (row := self._rows.get(str(id))) is None:
            raise KeyError(str(id))
        return row, self._rows.spec.tensors

    def _read_into(self, target: torch.Tensor, row: Row, kind: TensorType, number: int) -> None:
        self._reader.read_into(target, row, kind, number)

    def _row_bytes(self) -> int:
        """On average."""
        return 0 if isinstance(self._rows, BareIndex) else self._rows.totals.bytes // len(self)

    @contextmanager
    def _fetching(self, ids: Sequence[str | int], tensors: int) -> Iterator[Cache]:
        """A view that has asked a bucket for the first tensors of these ids, all at once."""
        if not self._remote:
            yield self
            return
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            own = self._with_ahead(pool)
            own._ask((self._find(id), number) for id in ids for number in range(tensors))
            yield own

    def _with_ahead(self, pool: Executor) -> Cache:
        view = object.__new__(type(self))
        vars(view).update(vars(self), _reader=cast(BucketReader, self._reader).with_ahead(pool))
        return view

    def _ask(self, wanted: Iterable[tuple[Found, int]]) -> None:
        cast(BucketReader, self._reader).ask(wanted)


def reading(root: Path, local_dir: str | os.PathLike[str] | None, local_bytes: int) -> Folder:
    if local_dir is None:
        return Folder(root)
    if not Folder(root).storage.remote:
        log.warning("local_dir is not used: %s is on a disk already.", root)
        return Folder(root)
    return Folder(root, copies=LocalCopies(local_path(local_dir).absolute(), local_bytes))


def _names(ids: Iterable[str | int]) -> list[str]:
    names = [str(id) for id in ids]
    if not names or isinstance(ids, str):
        raise ValueError("A batch needs a list of at least one id.")
    return names


def _current(folder: Folder) -> Catalogue | BareIndex:
    head = folder.head()
    if head and (catalogue := open_version(folder, head.version, pin=True)):
        return catalogue
    if head != folder.head():  # published and collected just now
        return _current(folder)
    index, lost = folder.read_index(), f"{folder.root} has lost its catalogue"
    if index is None and folder.exists(HEAD):
        raise KilnError(f"{lost}. Run `tensorkiln cache repair` on the folder.")
    if index is None:
        raise InputError(
            f"{folder.root} holds no published cache. Check the path, or run the command that "
            "makes it: that also restores a lost catalogue."
        )
    if folder.exists(HEAD):
        log.warning("%s: run `tensorkiln cache repair`.", lost)
    return BareIndex(folder, index)
