"""A row's tensors from its shard, held against their checksums."""

from functools import lru_cache

import torch
from torch import Tensor

from tensorkiln.core.errors import KilnError
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.rows import Row, TensorType, checksum
from tensorkiln.store.format.tensors import from_bytes

MAX_OPEN_FILES = 128


class ShardReader:
    _advice = "Run `tensorkiln cache repair` on the folder, then open the cache again."

    def __init__(self, folder: Folder, *, verify: bool) -> None:
        self._root, self._verify = folder.root, verify
        self._open = lru_cache(MAX_OPEN_FILES)(folder.storage.open)

    def read(self, row: Row, kind: TensorType, number: int) -> Tensor:
        shape = kind.shape_of(row)
        data = bytearray(kind.stored_bytes(shape))
        self._fill(memoryview(data), row, number)
        return from_bytes(data, kind, shape)

    def read_into(self, target: Tensor, row: Row, kind: TensorType, number: int) -> None:
        """Straight into a part of a batch, where that has the stored layout."""
        if kind.int8 or not target.is_contiguous() or not target.numel():
            target.copy_(self.read(row, kind, number))
        else:
            self._fill(target.view(-1).view(torch.uint8).numpy().data, row, number)

    def _fill(self, buffer: memoryview, row: Row, number: int) -> None:
        offset, expected = row.places[number]
        try:
            count = self._load(row.file, offset, buffer)
        except FileNotFoundError:
            raise self._damaged(row, "is missing") from None
        if count < len(buffer):
            raise self._damaged(row, "is cut short")
        if self._verify and row.key and checksum(buffer) != expected:
            raise self._damaged(row, "fails its checksum")

    def _load(self, file: str, offset: int, buffer: memoryview) -> int:
        return self._open(file).read_into(offset, buffer)

    def _damaged(self, row: Row, how: str) -> KilnError:
        self._open.cache_clear()  # a repair may put a sound file under the same name
        return KilnError(
            f"{self._root / row.file} {how}, so {row.id!r} cannot be read. {self._advice}"
        )
