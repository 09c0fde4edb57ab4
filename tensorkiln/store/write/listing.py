"""The listing: what the source files held when they were last read, by group.

It lets a plan read only the changed files, and look only at the groups that those bear on.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from tensorkiln.core.progress import progress, tracked
from tensorkiln.core.sorting import Sorter
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.rows import Row, text_hash
from tensorkiln.store.format.segments import Record, to_json
from tensorkiln.store.format.tables import Layers, Table
from tensorkiln.store.pipeline import Sources

CHUNK_ITEMS = 1000
_CHUNK_BYTES = 1 << 20
# The kinds of record, in the order of their keys.
_CHUNK = "c "  # a stretch of a file -> its items' groups
_FILE = "f "  # -> its stamp, its note, and a digest of each chunk
_GROUP = "g "  # -> its items as (file, chunk, item), its count of rows, and each id's origin


@dataclass(frozen=True)
class Listing:
    rules: str
    layers: Layers = ()
    rows: int = 0


def is_listed(table: Table, group: str) -> bool:
    """Whether the sources gave this group a row when they were last read."""
    record = table.get(_GROUP + group)
    return bool(record and record[2])


class ListingUpdate:
    """Reads the changed files. `finish` then reports every id that may have changed."""

    def __init__(self, folder: Folder, sources: Sources, earlier: Listing) -> None:
        self._sources, self._table, self._rows = (
            sources,
            Table(folder, earlier.layers),
            earlier.rows,
        )
        self._records: Sorter[Record] = Sorter(itemgetter(0))
        # A group, with a new item as (file, chunk, JSON), or with an id to report, or alone.
        self._touched: Sorter[Record] = Sorter(itemgetter(0))
        self._replaced: set[tuple[str, int]] = set()

        known = {key[len(_FILE) :]: rest for key, *rest in self._table.records(_FILE)}
        changed = []
        for file, stamp in sources.stamps.items():
            if file in known and (file in sources.busy or (stamp and known[file][0] == stamp)):
                sources.notes[file] = known.pop(file)[1]
            else:
                changed.append(file)
        with progress("Reading", len(changed), "files") as advance:
            for file in sources.in_turn(changed):
                self._read(file, known.pop(file, [None, None, []]))
                advance(1)
        for file, (_, _, digests) in known.items():
            self._records.add([_FILE + file])
            for number in range(len(digests)):
                self._replace(file, number, [])

    def touch(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._touched.add((self._sources.group_of(id), id))

    def touch_all(self) -> None:
        for record in self._table.records(_GROUP):
            self._touched.add((record[0][len(_GROUP) :],))

    def finish(
        self,
        listed: Callable[[Row], None],
        unlisted: Callable[[str, str | None], None],
        *,
        forget: bool,
    ) -> Listing:
        """`unlisted` gets an id and the file that last had it, which `forget` stops keeping."""

        def records() -> Iterator[Record]:
            yield from self._records
            touched = tracked("Comparing", self._touched, len(self._touched))
            for group, touches in groupby(touched, itemgetter(0)):
                old = self._table.get(_GROUP + group)
                _, items, count, origins = old or ("", [], 0, {})
                items = [item for item in items if (item[0], item[1]) not in self._replaced]
                asked = dict(origins)
                for _, *more in touches:
                    if len(more) == 3:
                        items.append([more[0], more[1], json.loads(more[2])])
                    elif more:
                        asked.setdefault(more[0], None)
                rows = self._sources.rows([(file, item) for file, _, item in items])
                self._rows += len(rows) - count
                now = {row.id: row.origin for row in rows}
                for row in rows:
                    listed(row)
                for id in asked.keys() - now.keys():
                    unlisted(id, asked[id])
                now = now if forget else origins | now
                new = [_GROUP + group, items, len(rows), now] if items or now else None
                if new != old:
                    yield new or [_GROUP + group]

        table = self._table.updated(records(), len(self._records) + len(self._touched))
        return Listing(self._sources.rules, table.stored(), self._rows)

    def _read(self, file: str, old: list[list[int] | None]) -> None:
        digests, old_digests = [], old[2] or []
        for number, chunk in enumerate(_chunks(self._sources.read(file))):
            digests.append(text_hash("".join(item for _, item in chunk)))
            if digests[-1:] != old_digests[number : number + 1]:
                self._replace(file, number, chunk)
        for number in range(len(digests), len(old_digests)):
            self._replace(file, number, [])
        note = self._sources.notes.setdefault(file, None)
        if note != old[1]:
            for number in range(len(old_digests)):
                self._touch_chunk(file, number)
        if (new := [self._sources.stamps[file], note, digests]) != old:
            self._records.add([_FILE + file, *new])

    def _replace(self, file: str, number: int, chunk: list[tuple[str, str]]) -> None:
        if self._touch_chunk(file, number):
            self._replaced.add((file, number))
        for group, item in chunk:
            self._touched.add((group, file, number, item), len(item))
        groups, key = [group for group, _ in chunk], f"{_CHUNK}{number} {file}"
        self._records.add([key, groups] if chunk else [key], 100 * len(groups))

    def _touch_chunk(self, file: str, number: int) -> bool:
        record = self._table.get(f"{_CHUNK}{number} {file}")
        for group in record[1] if record else ():
            self._touched.add((group,))
        return bool(record)


def _chunks(items: Iterable[tuple[str, object]]) -> Iterator[list[tuple[str, str]]]:
    """A chunk that is as it was needs no more work, so appending to a large file is cheap."""
    chunk, size = [], 0
    for group, item in items:
        chunk.append((group, to_json(item)))
        size += len(chunk[-1][1])
        if len(chunk) >= CHUNK_ITEMS or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
