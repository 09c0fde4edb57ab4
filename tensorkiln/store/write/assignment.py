"""From wanted rows to a plan: what is stored already, what to copy, what to encode, in which unit.

Rows pass through sorters, so memory does not grow with their number.
"""

import itertools
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from operator import attrgetter, itemgetter

from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.progress import tracked
from tensorkiln.core.sorting import Sorter
from tensorkiln.store.format.catalogue import Catalogue, Tally
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.rows import Row, Spec
from tensorkiln.store.format.segments import Record
from tensorkiln.store.format.tables import Table
from tensorkiln.store.pipeline import BadInput, Measure
from tensorkiln.store.write.inventory import Inventory
from tensorkiln.store.write.plan import READY, CachePlan, Copy, Unit, unit_key
from tensorkiln.store.write.units import UnitCutter

_NO_UNIT = 2**62


class Assignment:
    """Tell it of rows with `want`, `move` and `remove`. Then `assign`, and take the `plan`."""

    def __init__(
        self, folder: Folder, spec: Spec, published: Catalogue | None, inventory: Inventory
    ) -> None:
        self.published, self._folder, self._spec = published, folder, spec
        self._inventory, self._identity = inventory, digest_json(spec.identity)
        self.same_identity = published is not None and published.spec.identity == spec.identity
        self.base = published if published and self.same_identity else None
        if self.base and "" in self.base.files:
            self.base = None
        in_use = published.files if published else ()
        self.damaged = {name for name in in_use if not inventory.is_sound(name)}
        self.bad: dict[str, str] = {}
        self._removed_from: dict[str, int] = defaultdict(int)
        self._units: dict[int, Unit] = defaultdict(Unit)
        self._files: set[str] = set()
        self._longest: tuple[int, int | None] = -1, None
        self._tally = Tally(spec, self.base)
        self._counts = dict.fromkeys(("added", "changed", "removed"), 0)
        self._ready: Sorter[Record] = Sorter(itemgetter(0))
        self._members: Sorter[tuple[int, str, Row, Copy]] = Sorter(itemgetter(0, 1))
        self._by_key: Sorter[Row] = Sorter(_key_then_unit)

    def old(self, id: str) -> Row | None:
        return self.published.get(id) if self.published else None

    def want(self, row: Row) -> None:
        old = self.old(row.id)
        if not (old and old.key == row.key and self.same_identity):
            self._by_key.add(Row(*row[:3], origin=row.origin), len(row.source))
        elif not self.base or old.file in self.damaged or old.source != row.source:
            # A damaged shard's rows keep their unit, and its sound bytes are copied.
            unit = old.unit if self.base else -1
            row = old._replace(source=row.source, origin=row.origin or old.origin)
            if row.file in self.damaged:
                self._by_key.add(row._replace(unit=unit), len(row.source))
            else:
                self._keep(row)

    def move(self, row: Row) -> None:
        """Copy a sound row to a new unit."""
        self._by_key.add(row._replace(unit=-1), len(row.source))

    def remove(self, old: Row) -> None:
        self._removed_from[old.origin or ""] += 1
        self._count(old.id, None)
        self._ready.add((READY + old.id, None))

    def assign(
        self,
        measure: Callable[[Sorter[Row]], Iterable[Measure | BadInput]],
        order: str,
        shard_size: int | None,
        *,
        first_unit: int = 0,
        keep_last_good: bool = False,
    ) -> None:
        """Each key that is not stored is measured and encoded once, by its first row."""
        by_order = attrgetter(order, "id")
        firsts: Sorter[Row] = Sorter(attrgetter("id"))
        encoded: Sorter[Row] = Sorter(by_order)
        repeats: Sorter[tuple[str, bool, Row]] = Sorter(itemgetter(0, 1))
        copied: Sorter[tuple[Row, Copy]] = Sorter(lambda pair: by_order(pair[0]))
        for key, rows in groupby(
            tracked("Looking up", self._by_key, len(self._by_key)), attrgetter("key")
        ):
            stored, first = self._best_stored(key), None
            for row in rows:
                if stored and self._is_revived(row):
                    continue
                if source := self._source(row, stored):
                    copy = source.file, source.places
                    self._files.add(source.file)
                    copied.add((_measured(row, source[3:6]), copy), len(row.source))
                elif first is None:
                    first = row
                    (firsts if row.length < 0 else encoded).add(row, len(row.source))
                else:
                    repeats.add((key, True, row), len(row.source))
        self._by_key = Sorter(_key_then_unit)

        reasons: dict[str, str] = {}
        for row, found in zip(firsts, measure(firsts) if len(firsts) else (), strict=True):
            if isinstance(found, BadInput):
                reasons[row.key] = found.reason
                self._refuse(row, found.reason, keep_last_good)
            else:
                encoded.add(_measured(row, found), len(row.source))
        del firsts

        # Copies come last, so that the unit that encodes a key seldom keeps another waiting.
        count = len(encoded) + len(repeats) + len(copied)
        cutter = UnitCutter(self._free_units(first_unit), shard_size, count)
        any_repeats = len(repeats) > 0
        for row in tracked("Planning", encoded, len(encoded)):
            row = self._build(row, None, cutter)
            if any_repeats:
                repeats.add((row.key, False, row._replace(source="")))
        for _, is_repeat, row in repeats:
            if not is_repeat:
                first = row
            elif row.key in reasons:
                self._refuse(row, reasons[row.key], keep_last_good)
            elif first:
                copied.add((_measured(row, first[3:6]), first.unit), len(row.source))
        for row, where in copied:
            self._build(row, where, cutter)

    def plan(self, shard_size: int | None, *, index: bool) -> CachePlan:
        by_unit, tally = groupby(self._members, itemgetter(0)), self._tally
        units = ((unit_key(unit), [one[2:] for one in members]) for unit, members in by_unit)
        table = Table(self._folder).updated(chain(self._ready, units), 0)
        stored = self._inventory.shards
        return CachePlan(
            id=uuid.uuid4().hex,
            spec=self._spec,
            published=self._folder.current(),
            base=self.base.version if self.base else None,
            layers=table.stored(),
            units=dict(sorted(self._units.items())),
            all_units=sorted({*self._units, *(use.unit for f, use in tally.shards.items() if f)}),
            longest=self._longest[1],
            files={f: stored[f].file_bytes for f in self._files if self._inventory.is_sound(f)},
            damaged=sorted(self.damaged | self._inventory.damaged),
            totals=tally.totals,
            changes=self._counts,
            removed_from=dict(self._removed_from),
            shard_size=shard_size,
            index=index and self._spec.can_index,
        )

    def _best_stored(self, key: str) -> Row | None:
        """A sound place of this content, or else one in a damaged shard."""
        damaged = None
        for row in self._inventory.find(self._identity, key):
            if self._inventory.is_sound(row.file):
                return row
            damaged = damaged or row
        return damaged

    def _is_revived(self, row: Row) -> bool:
        """A sound shard has this id and key already, as after an undone edit or a stopped run."""
        if row.file and row.file not in self.damaged:  # it is being moved
            return False
        found = self._inventory.find(self._identity, row.key, row.id)
        sound = [one for one in found if self._inventory.is_sound(one.file)]
        if sound:
            newest = max(sound, key=attrgetter("unit"))
            self._keep(newest._replace(id=row.id, source=row.source, origin=row.origin))
        return bool(sound)

    def _source(self, row: Row, stored: Row | None) -> Row | None:
        """Where to copy from. In a damaged shard the bytes must be there; a checksum decides."""
        for one in sorted(filter(None, [row, stored]), key=self._is_unsound):
            shapes = ((kind, kind.shape_of(one)) for kind in self._spec.tensors)
            sizes = (kind.stored_bytes(shape) for kind, shape in shapes)
            ends = [place[0] + size for place, size in zip(one.places, sizes, strict=False)]
            if ends and max(ends) <= self._inventory.sizes.get(one.file, -1):
                return one
        return None

    def _is_unsound(self, row: Row) -> bool:
        return not self._inventory.is_sound(row.file)

    def _keep(self, row: Row) -> None:
        self._files.add(row.file)
        self._count(row.id, row)
        self._ready.add((READY + row.id, row), len(row.source))

    def _count(self, id: str, row: Row | None) -> None:
        old = self.old(id)
        if old and self.base:
            self._tally.count(old, -1)
        if row:
            self._tally.count(row)
        if not (old and row and old.key == row.key and self.same_identity):
            self._counts["changed" if old and row else "added" if row else "removed"] += 1

    def _refuse(self, row: Row, reason: str, keep_last_good: bool) -> None:
        self.bad[row.id] = reason
        if old := self.old(row.id):
            sound = self.same_identity and old.file not in self.damaged
            self._keep(old) if keep_last_good and sound else self.remove(old)

    def _build(self, row: Row, copy: Copy, cutter: UnitCutter) -> Row:
        size = self._spec.row_bytes(row)
        number = row.unit if row.unit >= 0 else cutter.unit_for(row, size)
        row, unit = Row._make((*row[:7], number, "", ())), self._units[number]
        unit.rows += 1
        unit.tokens += row.length
        unit.bytes += size
        if copy is None:
            unit.encode_rows += 1
            unit.encode_tokens += row.length
            self._longest = max(self._longest, (row.length, number))
        elif isinstance(copy, int) and copy != number and copy not in unit.after:
            unit.after.append(copy)
        self._count(row.id, row)
        self._members.add((number, row.id, row, copy), len(row.source))
        return row

    def _free_units(self, first: int) -> Iterator[int]:
        """A number that was never built is used again, so a new plan keeps most partitions."""
        head, shards = self._folder.head(), self.base.shards.values() if self.base else ()
        first = max(first, head.next_unit if head else 0, *(use.unit + 1 for use in shards))
        taken = self._inventory.units()
        return (number for number in itertools.count(first) if number not in taken)


def _measured(row: Row, measure: Iterable[object]) -> Row:
    return Row._make(chain(row[:3], measure, row[6:]))


def _key_then_unit(row: Row) -> tuple[str, int, str]:
    """A key's first row is in its lowest unit, so a unit waits only for lower ones."""
    return row.key, row.unit if row.unit >= 0 else _NO_UNIT, row.id
