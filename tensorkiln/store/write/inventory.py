"""Every row in every shard, live or dead, by its key. It only saves reading the shards' headers."""

from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from tensorkiln.core.files.records import Json
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.progress import tracked
from tensorkiln.core.sorting import Sorter
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.rows import Row, text_hash
from tensorkiln.store.format.segments import DamagedSegmentError, Record
from tensorkiln.store.format.shards import (
    SHARD_NAME,
    mark_damaged,
    marked_damaged,
    overwritten,
    read_shard,
)
from tensorkiln.store.format.tables import Layers, Table

RECORD = ".kiln/inventory.json"
_SHARD = "shard "  # a row's key starts with a hexadecimal digit


class ShardFacts(NamedTuple):
    unit: int
    file_bytes: int
    identity: str
    """Its digest."""
    check: Json | None
    rows: int
    tokens: int


class Inventory:
    """Without `rows` it knows only the shards, and stores nothing. `anew` trusts nothing stored."""

    def __init__(self, folder: Folder, *, rows: bool = True, anew: bool = False) -> None:
        listed = folder.shards()
        self.sizes = {name: found.size for name, found in listed.items()}
        stored = [] if anew else stored_layers(folder)
        try:
            self._take(folder, stored, rows=rows)
        except DamagedSegmentError:
            self._take(folder, [], rows=rows)
        spoiled = overwritten(folder, {name: found.written_ns for name, found in listed.items()})
        spoiled |= set(filter(SHARD_NAME.fullmatch, self.sizes.keys() - self.shards.keys()))
        marked = marked_damaged(folder)
        for name in spoiled - marked if rows else ():  # after a publish, no time gives them away
            mark_damaged(folder, name)
        cut = {name for name, shard in self.shards.items() if shard.file_bytes != self.sizes[name]}
        self.damaged = cut | spoiled | marked

    def is_sound(self, name: str) -> bool:
        return name in self.shards and name not in self.damaged

    def units(self) -> set[int]:
        """The numbers that a file has, sound or not."""
        names = filter(None, map(SHARD_NAME.fullmatch, self.sizes))
        return {int(name[1]) for name in names} | {shard.unit for shard in self.shards.values()}

    def find(self, identity: str, key: str, id: str | None = None) -> Iterator[Row]:
        """The places of this content, sound or not. With `id`, those stored under that name."""
        for _, file, *measure, places in self._table.records(_key(identity, key, id)):
            if (shard := self.shards.get(file)) and shard.identity == identity:
                yield Row._make(("", key, "", *measure, None, shard.unit, file, places))

    def _take(self, folder: Folder, layers: Layers, *, rows: bool) -> None:
        table = Table(folder, layers)
        known = {key[len(_SHARD) :]: ShardFacts(*facts) for key, *facts in table.records(_SHARD)}
        if 2 * len(known.keys() & self.sizes.keys()) < len(known):  # mostly of deleted shards
            table, known = Table(folder), {}
        self.shards = {name: facts for name, facts in known.items() if name in self.sizes}
        new: Sorter[Record] = Sorter(itemgetter(0))
        names = sorted(self.sizes.keys() - known.keys())
        shards = zip(names, folder.each(partial(read_shard, folder), names), strict=True)
        for name, shard in tracked("Listing", shards, len(names), "shards"):
            if not shard:
                continue
            identity, check = digest_json(shard.spec.identity), shard.check
            counts = len(shard.rows), sum(row.length for row in shard.rows)
            self.shards[name] = ShardFacts(shard.unit, shard.file_bytes, identity, check, *counts)
            if rows:
                new.add([_SHARD + name, *self.shards[name]])
                ending = f"{text_hash(name) % 2**32:08x}"
                for row in shard.rows:
                    new.add([_key(identity, row.key, row.id) + ending, name, *row[3:6], row.places])
        self._table = table.updated(new, len(new)) if len(new) else table
        if len(new):
            folder.write_record(RECORD, {"layers": self._table.stored()})


def stored_layers(folder: Folder) -> Layers:
    layers: Layers = folder.record(RECORD).get("layers", [])
    return layers


def _key(identity: str, key: str, id: str | None) -> str:
    return f"{identity[:8]}{key} " + ("" if id is None else f"{text_hash(id):016x}")
