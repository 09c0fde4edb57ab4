"""A folder with only `index.json` and shards, as older scripts left them."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile

import pyarrow as pa

from tensorkiln.core.errors import KilnError
from tensorkiln.core.files.headers import ALL_DTYPES
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.rows import Row, TensorType
from tensorkiln.store.format.shards import SHARD_NAME, read_header, read_shard

Found = tuple[Row, Sequence[TensorType]]


class BareIndex:
    """Rows of our own shards have their checksums. Others have no key, and are read unchecked."""

    def __init__(self, folder: Folder, index: dict[str, str]) -> None:
        self._folder, self._index = folder, index
        self._rows_in = lru_cache(maxsize=256)(self._read_rows)

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, id: str) -> bool:
        return id in self._index

    @cached_property
    def _ids(self) -> list[str]:
        return sorted(self._index)

    def ids(self, prefix: str = "") -> Iterator[str]:
        later = map(self._ids.__getitem__, range(bisect_left(self._ids, prefix), len(self)))
        return takewhile(lambda id: id.startswith(prefix), later)

    def find(self, id: str) -> Found:
        name = self._index[id]
        if found := self._rows_in(name).get(id):
            return found
        raise KilnError(f"{self._folder.root / name} lacks {id!r}. Restore it, or encode it again.")

    def id_of(self, source: str) -> str:
        raise KilnError(
            f"{self._folder.root} has no catalogue, and so no prompt texts. Run `tensorkiln embed` "
            "on it, or `tensorkiln cache adopt` if tensorkiln did not make it."
        )

    def columns(self) -> pa.Table:
        numbers = {name: at for at, name in enumerate(sorted(set(self._index.values())))}
        by_shard = sorted(self._ids, key=self._index.__getitem__)  # so each header is read once
        lengths = {id: self.find(id)[0].length for id in by_shard}
        units = [numbers[self._index[id]] for id in self._ids]
        schema = pa.schema({"id": pa.large_string(), "length": pa.int64(), "unit": pa.int64()})
        return pa.table([self._ids, [lengths[id] for id in self._ids], units], schema)

    def _read_rows(self, name: str) -> dict[str, Found]:
        if shard := read_shard(self._folder, name) if SHARD_NAME.fullmatch(name) else None:
            return {row.id: (row, shard.spec.tensors) for row in shard.rows}
        header = None if SHARD_NAME.fullmatch(name) else read_header(self._folder, name)
        if header is None:
            raise KilnError(
                f"{self._folder.root / name} is missing or damaged. Restore it, or encode it again."
            )
        dtypes, found = {stored.code: dtype for dtype, stored in ALL_DTYPES.items()}, {}
        for id, tensor in header.tensors.items():
            shape, places = tensor["shape"], [[header.offset(id), 0]]
            row = Row(id, "", "", shape[0] if len(shape) > 1 else 1, file=name, places=places)
            found[id] = row, [TensorType("states", dtypes[tensor["dtype"]], shape)]
        return dict(found)
