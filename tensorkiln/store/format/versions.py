"""A version: a small manifest over two tables, of its rows and of its shards."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tensorkiln.core.files.records import sealed
from tensorkiln.storage.interface import File
from tensorkiln.store.format import format1
from tensorkiln.store.format.catalogue import Catalogue, ShardUse, Tally, Totals
from tensorkiln.store.format.folder import COPIES, FORMAT, SEGMENTS, VERSIONS, Folder, copy_of
from tensorkiln.store.format.rows import Row, Spec, text_hash
from tensorkiln.store.format.segments import Record, Segment
from tensorkiln.store.format.tables import Table, newest, segment_names

VERSION_NAME = re.compile(r"[0-9a-f]{16}")
_IDS_AT_ONCE = 8192


class Manifest:
    """The `Catalogue` of a version in today's format."""

    def __init__(
        self, version: str, spec: Spec, totals: Totals, table: Table, shard_table: Table
    ) -> None:
        self.version, self.spec, self.totals = version, spec, totals
        self.table, self.shard_table = table, shard_table
        self.pins: list[File] = []

    @cached_property
    def shards(self) -> dict[str, ShardUse]:
        return {name: ShardUse(*use) for name, *use in self.shard_table.records()}

    @cached_property
    def files(self) -> dict[str, int]:
        return {name: use.file_bytes for name, use in self.shards.items()}

    def segments(self) -> set[str]:
        return segment_names(self.table.stored(), self.shard_table.stored())

    def __len__(self) -> int:
        return self.totals.rows

    def get(self, id: str) -> Row | None:
        record = self.table.get(id)
        return Row._make(record) if record else None

    def rows(self, prefix: str = "") -> Iterator[Row]:
        return map(Row._make, self.table.records(prefix))

    def ids(self) -> Iterator[str]:
        layers = [chain.from_iterable(map(_ids, layer)) for layer in self.table.layers]
        return (id for id, length in newest(layers) if length >= 0)

    def id_of(self, source: str) -> str | None:
        wanted, found = np.uint32(text_hash(source) % 2**32), []
        for segment, hashes, blocks in self._by_source:
            near = blocks[hashes.searchsorted(wanted) : hashes.searchsorted(wanted, "right")]
            records = chain.from_iterable(map(segment.block, np.unique(near).tolist()))
            rows = (self.get(one[0]) for one in records if len(one) > 1 and one[2] == source)
            found.append(next((row.id for row in rows if row and row.source == source), None))
        return min((id for id in found if id is not None), default=None)

    def columns(self) -> pa.Table:
        import pyarrow.compute as pc

        segments = chain.from_iterable(self.table.layers)
        table = pa.concat_tables(one.columns().select(["id", "length", "unit"]) for one in segments)
        if len(self.table.layers) == 1:
            return table.combine_chunks()
        table = table.combine_chunks().sort_by("id")  # it is stable, so an id's newest comes first
        firsts = np.append(True, pc.not_equal(table["id"][1:], table["id"][:-1]))
        return table.filter(firsts & (table["length"].to_numpy() >= 0)).combine_chunks()

    @cached_property
    def _by_source(self) -> list[tuple[Segment, NDArray[Any], NDArray[Any]]]:
        found = []
        for segment in chain.from_iterable(self.table.layers):
            table = segment.columns()
            hashes, blocks = (np.from_dlpack(table[one].chunk(0)) for one in ("source", "block"))
            order = np.argsort(hashes)
            found.append((segment, hashes[order], blocks[order]))
        return found


def manifest_file(version: str) -> str:
    return f"{VERSIONS}{version}.json"


def version_files(version: str) -> list[str]:
    """Any one of them makes the version exist."""
    name = manifest_file(version)
    return [copy_of(name), name, format1.catalogue_file(version)]


def list_versions(folder: Folder) -> list[str]:
    names = [*folder.storage.list(VERSIONS), *folder.storage.list(COPIES)]
    found = {name.partition(".")[0] for name in names}.union(format1.versions(folder))
    return sorted(filter(VERSION_NAME.fullmatch, found))


def open_version(folder: Folder, version: str | None, *, pin: bool = False) -> Catalogue | None:
    """None where it is lost or damaged. With `pin`, gc keeps it while the result lives."""
    if version is None:
        return None
    name, pins = manifest_file(version), []
    for one in (name, copy_of(name)) if pin else ():  # restoring one of them drops its pin
        with suppress(FileNotFoundError):
            pins.append(folder.storage.open(one, pin=True))
    if not (stored := folder.record_or_copy(name)):
        return format1.open_version(folder, version, pin=pin)
    tables = Table(folder, stored["rows"]), Table(folder, stored["shards"])
    manifest = Manifest(version, Spec.of_json(stored), Totals(**stored["totals"]), *tables)
    manifest.pins = pins
    return manifest


def derive(
    folder: Folder, base: Catalogue | None, changes: Iterable[Record], count: int, tally: Tally
) -> Manifest:
    """Write the segments of `base` with these sorted changes, which `tally` counts by their end."""
    if isinstance(base, Manifest):
        table, shard_table, old = base.table, base.shard_table, base.shards
    else:  # a first version, or the one that migrates a cache
        table, shard_table, old = Table(folder), Table(folder), {}
        changes = newest([changes, base.rows() if base else ()])
    table = table.updated(changes, count, SEGMENTS, row_columns)
    shards = [
        (name, *tally.shards.get(name, ()))
        for name in sorted(old.keys() | tally.shards.keys())
        if old.get(name) != tally.shards.get(name)
    ]
    shard_table = shard_table.updated(shards, len(shards), SEGMENTS)
    return Manifest(tally.version, tally.spec, tally.totals, table, shard_table)


def write_manifest(folder: Folder, manifest: Manifest) -> None:
    tables = {"rows": manifest.table.stored(), "shards": manifest.shard_table.stored()}
    data = sealed(vars(manifest.spec) | {"totals": manifest.totals.stored()} | tables, FORMAT)
    folder.put(manifest_file(manifest.version), data)
    folder.put_copy(manifest_file(manifest.version), data)


def row_columns(records: list[Record]) -> dict[str, pa.Array]:
    """What is wanted of all rows at once. A removal has the length -1."""
    rows = [Row._make(one) if len(one) > 1 else Row(one[0], "", "") for one in records]
    return {
        "id": pa.array([row.id for row in rows], pa.large_string()),
        "length": pa.array([row.length for row in rows], pa.int64()),
        "unit": pa.array([row.unit for row in rows], pa.int64()),
        "source": pa.array([text_hash(row.source) % 2**32 for row in rows], pa.uint32()),
    }


def _ids(segment: Segment) -> Iterator[Record]:
    for batch in segment.columns().to_batches(_IDS_AT_ONCE):
        yield from zip(batch["id"].to_pylist(), batch["length"].to_pylist(), strict=True)
