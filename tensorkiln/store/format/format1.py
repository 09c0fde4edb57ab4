"""All that is known of format 1, in which a version is one Arrow file and a row is one tensor.

It is only read. The first version that is published on top of it is written whole, in format 2,
and the older ones stay as they are until gc takes them.
"""

import json
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from tensorkiln.core.files.records import Json
from tensorkiln.core.formats import require_known_format
from tensorkiln.storage.interface import File
from tensorkiln.store.format.catalogue import ShardUse, Tally, Totals
from tensorkiln.store.format.folder import HEAD, Folder
from tensorkiln.store.format.rows import Row, Spec, TensorType, text_hash

PLAN = ".kiln/plan.arrow"
_CATALOGUE = "catalogue-"
_COLUMNS = ["id", "key", "source", "length", "info", "origin", "unit", "file", "offset", "checksum"]
_ROWS_AT_ONCE = 1024
_CHECKSUM_BYTES = 16


class ArrowCatalogue:
    """The `Catalogue` of a version in format 1."""

    def __init__(self, table: pa.Table, about: Json, file: File) -> None:
        self.version: str = about["version"]
        self.files: dict[str, int] = about["files"]
        self.spec, self._table, self._pin = spec_of(about), table, file
        self._cells = {name: table[name].chunk(0) for name in _COLUMNS}
        self._lookups = {
            name: (self._array(f"{name}_hash", np.uint64), self._array(f"{name}_row", np.int64))
            for name in ("id", "source")
        }

    @cached_property
    def _tally(self) -> Tally:
        tally = Tally(self.spec)
        for row in self.rows():
            tally.count(row, file_bytes=self.files[row.file])
        return tally

    @property
    def shards(self) -> dict[str, ShardUse]:
        return self._tally.shards

    @property
    def totals(self) -> Totals:
        return self._tally.totals

    def __len__(self) -> int:
        return len(self._table)

    def get(self, id: str) -> Row | None:
        at = self._find("id", id)
        return None if at is None else _row(*[one[at].as_py() for one in self._cells.values()])

    def rows(self, prefix: str = "") -> Iterator[Row]:
        first = bisect_left(range(len(self)), prefix, key=lambda at: self._cells["id"][at].as_py())
        # Every id that starts with the prefix comes before the first that does not.
        end = bisect_left(
            range(len(self)),
            True,
            first,
            key=lambda at: not self._cells["id"][at].as_py().startswith(prefix),
        )
        return _rows(self._table.slice(first, end - first))

    def ids(self) -> Iterator[str]:
        for batch in self._table.select(["id"]).to_batches(_ROWS_AT_ONCE):
            yield from batch["id"].to_pylist()

    def id_of(self, source: str) -> str | None:
        at = self._find("source", source)
        return None if at is None else str(self._cells["id"][at].as_py())

    def columns(self) -> pa.Table:
        return self._table.select(["id", "length", "unit"])

    def _array(self, name: str, dtype: type[np.integer[Any]]) -> NDArray[Any]:
        return np.frombuffer(self._table[name].chunk(0).buffers()[1], dtype, len(self))

    def _find(self, column: str, text: str) -> int | None:
        (hashes, rows), wanted = self._lookups[column], text_hash(text)
        first = int(hashes.searchsorted(np.uint64(wanted)))
        for at in takewhile(lambda at: hashes.item(at) == wanted, range(first, len(hashes))):
            if self._cells[column][rows.item(at)].as_py() == text:
                return int(rows.item(at))
        return None


class LastRun(NamedTuple):
    """What format 1's plan still says."""

    spec: Spec
    finished: bool
    shard_size: int | None
    units: set[int]
    files: set[str]
    rows: Iterator[Row]
    """Without their places."""


def catalogue_file(version: str) -> str:
    return f".kiln/{_CATALOGUE}{version}.arrow"


def versions(folder: Folder) -> list[str]:
    names = (name for name in folder.storage.list(".kiln/") if name.startswith(_CATALOGUE))
    return [name.removeprefix(_CATALOGUE).removesuffix(".arrow") for name in names]


def open_version(folder: Folder, version: str, *, pin: bool) -> ArrowCatalogue | None:
    found = _read(folder, catalogue_file(version), pin=pin)
    return ArrowCatalogue(*found) if found else None


def last_run(folder: Folder) -> LastRun | None:
    if not (found := _read(folder, PLAN)):
        return None
    table, about, _ = found
    return LastRun(
        spec_of(about),
        about["id"] == folder.record(HEAD).get("plan"),
        about["shard_size"],
        set(map(int, about["units"])),
        set(about["files"]),
        (row._replace(file="", places=()) for row in _rows(table)),
    )


def head_fields(folder: Folder) -> Json:
    """What a new head must repeat while that plan stands, as it does through a repair."""
    return {"plan": folder.record(HEAD).get("plan")} if folder.exists(PLAN) else {}


def leftovers(folder: Folder) -> list[str]:
    """What only the first release's writers use."""
    return [PLAN, ".kiln/inventory.arrow", *folder.names_in(".kiln/prompts/")]


def spec_of(about: Json) -> Spec:
    layout, name = about["layout"], "embeds" if about["pipeline"] == "media" else "states"
    shape = [layout["width"]] if layout["pooled"] else ["length", layout["width"]]
    tensor = TensorType(name, layout["dtype"], shape)
    return Spec(about["pipeline"], about["identity"], about["job"], [tensor])


def upgraded_shard(about: Json) -> Json:
    """What a shard's header, or an adopted shard's record, would say in format 2."""
    if "layout" not in about:
        return about
    rows = {
        id: [row["key"], row["source"], row["length"], row.get("info"), None, [row["checksum"]]]
        for id, row in about["rows"].items()
    }
    return about | vars(spec_of(about)) | {"rows": rows}


def _rows(table: pa.Table) -> Iterator[Row]:
    for batch in table.select(_COLUMNS).to_batches(_ROWS_AT_ONCE):
        yield from map(_row, *(column.to_pylist() for column in batch.columns))


def _row(*cells: Any) -> Row:
    id, key, source, length, info, origin, unit, file, offset, checksum = cells
    return Row(id, key, source, length, info, None, origin, unit, file, [[offset, checksum]])


def _read(folder: Folder, name: str, *, pin: bool = False) -> tuple[pa.Table, Json, File] | None:
    """None where the file is lost or damaged. Its one checksum covers all of it."""
    try:
        file = folder.storage.open(name, pin=pin)
        data = memoryview(file.whole())
        reader = pa.ipc.open_file(pa.py_buffer(data))
        metadata = reader.schema.metadata[b"tensorkiln"]
        about = json.loads(metadata)
        # The checksum stands in the footer's copy of the metadata, and covers all other bytes.
        footer = len(data) - 10 - int.from_bytes(data[-10:-6], "little")
        opening = b'{"file_checksum": "'
        place = footer + bytes(data[footer:]).rindex(opening) + len(opening)
        digest = xxhash.xxh3_64(data[:place])
        digest.update(data[place + _CHECKSUM_BYTES :])
        if digest.hexdigest() != about["file_checksum"]:
            return None
    except PermissionError:
        raise
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        return None
    require_known_format(folder.root / name, about["format"], 1)
    return reader.read_all(), about, file
