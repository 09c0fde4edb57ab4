"""The samples of one version of a training set, by id."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from tensorkiln.core.files.paths import any_path, in_bucket, local_path
from tensorkiln.store.format.rows import Row, text_hash
from tensorkiln.store.read.cache import LOCAL_BYTES, Cache, reading
from tensorkiln.training.format import LATENTS, Sample, open_set, pins_of
from tensorkiln.training.read.assembly import Choice, assemble

_ALL = 2**64


class Samples(Mapping[str, dict[str, torch.Tensor]]):
    def __init__(
        self,
        path: str | os.PathLike[str],
        version: str | None = None,
        *,
        verify: bool = True,
        local_dir: str | os.PathLike[str] | None = None,
        local_bytes: int = LOCAL_BYTES,
    ) -> None:
        self._root, local_dir = (
            any_path(path).absolute(),
            local_dir and local_path(local_dir).absolute(),
        )
        self._options: dict[str, Any] = {
            "verify": verify,
            "local_dir": local_dir,
            "local_bytes": local_bytes,
        }
        self._catalogue = open_set(
            reading(self._root, local_dir if in_bucket(self._root) else None, local_bytes), version
        )
        self._setup = setup = self._catalogue.spec.setup
        found = {name: pin.find(self._root, setup) for name, pin in pins_of(setup).items()}
        self._caches = {
            name: Cache(folder.root, catalogue.version, **self._options)
            for name, (folder, catalogue) in found.items()
        }
        self._share = 0, _ALL
        """The range of the ids' hashes that belongs to it."""

    @property
    def version(self) -> str:
        return self._catalogue.version

    def __len__(self) -> int:
        return len(self._catalogue) if self._share == (0, _ALL) else len(self._column("hash"))

    def __iter__(self) -> Iterator[str]:
        return filter(self._is_in_share, self._catalogue.ids())

    def __contains__(self, id: object) -> bool:
        known = isinstance(id, str | int) and self._catalogue.get(str(id))
        return bool(known) and self._is_in_share(str(id))

    def __getitem__(self, id: str | int) -> dict[str, torch.Tensor]:
        """The latent's mean and the first caption, with no batch axis."""
        sample = Sample.of(self._row(id))
        batch = assemble(
            self._caches, self._setup, [Choice(sample.picture, "", sample.captions[0])]
        )
        del batch["captions"]
        shared = {"text_ids"} if self._setup["family"] == "flux" else ()
        return {name: one if name in shared else one[0] for name, one in batch.items()}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._root)!r}, version={self.version!r})"

    def __eq__(self, other: object) -> bool:
        """A mapping's own would read every tensor."""
        return isinstance(other, Samples) and self.__getstate__() == other.__getstate__()

    def __getstate__(self) -> tuple[Path, str, dict[str, Any], tuple[int, int]]:
        return self._root, self.version, self._options, self._share

    def __setstate__(self, state: tuple[Path, str, dict[str, Any], tuple[int, int]]) -> None:
        Samples.__init__(self, state[0], state[1], **state[2])
        self._share = state[3]

    def info(self, id: str | int) -> dict[str, Any]:
        """Its `captions` and `repeats`, and what the latent cache knows. It reads no tensor."""
        sample = Sample.of(self._row(id))
        text = next(cache for name, cache in self._caches.items() if name != LATENTS)
        captions = [text.info(caption)["source"] for caption in sample.captions]
        own = {"captions": captions, "repeats": sample.repeats}
        return self._caches[LATENTS].info(sample.picture) | own

    def split(self, validation: float) -> tuple[Self, Self]:
        """The rest, and about this share. The id alone decides, so every version agrees."""
        if not 0 < validation < 1:
            raise ValueError("validation is a share between 0 and 1, such as 0.05.")
        (start, end), parts = self._share, (copy.copy(self), copy.copy(self))
        edge = start + int(validation * (end - start))
        parts[0]._share, parts[1]._share = (edge, end), (start, edge)
        return parts

    def _row(self, id: str | int) -> Row:
        row = self._catalogue.get(str(id))
        if row is None or not self._is_in_share(row.id):
            raise KeyError(str(id))
        return row

    def _is_in_share(self, id: str) -> bool:
        return self._share[0] <= text_hash(id) < self._share[1]

    @cached_property
    def _table(self) -> pa.Table:
        [segments] = self._catalogue.table.layers
        return pa.concat_tables(segment.columns() for segment in segments)

    @cached_property
    def _positions(self) -> NDArray[np.intp]:
        """Of its samples in the table."""
        hashes, (start, end) = self._numbers("hash"), self._share
        return np.flatnonzero((hashes >= np.uint64(start)) & (hashes <= np.uint64(end - 1)))

    def _column(self, name: str) -> NDArray[Any]:
        return self._numbers(name)[self._positions]

    def _numbers(self, name: str) -> NDArray[Any]:
        # pyarrow's own conversion would import pandas.
        return np.concatenate([np.from_dlpack(chunk) for chunk in self._table[name].chunks])

    def _id_at(self, number: int) -> str:
        return str(self._table["id"][int(self._positions[number])].as_py())
