"""A table: a sorted map, kept as layers of segments. A change adds a layer and rewrites nothing."""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, takewhile
from operator import itemgetter
from typing import Any

from tensorkiln.store.format.folder import SCRATCH, Folder
from tensorkiln.store.format.rows import checksum
from tensorkiln.store.format.segments import (
    Columns,
    Record,
    Segment,
    SegmentSummary,
    line_start,
    write_segments,
)

_MAX_OPEN_SEGMENTS = 128

Layers = Sequence[Sequence[Sequence[Any]]]
"""As stored: the newest layer first, each with the summaries of its segments in order."""


class Table:
    def __init__(self, folder: Folder, layers: Layers = ()) -> None:
        self._folder = folder
        open = lru_cache(_MAX_OPEN_SEGMENTS)(folder.open_segment)
        self._use(
            [[Segment(folder, SegmentSummary(*one), open) for one in layer] for layer in layers]
        )

    def _use(self, layers: list[list[Segment]]) -> None:
        self.layers = layers
        self._lasts = [[segment.summary.last for segment in layer] for layer in layers]

    def stored(self) -> Layers:
        return [[segment.summary for segment in layer] for layer in self.layers]

    def get(self, key: str) -> Record | None:
        if not self.layers:
            return None
        start, oldest = line_start(key), self.layers[-1]
        for layer, lasts in zip(self.layers, self._lasts, strict=True):
            at = bisect_left(lasts, key)
            if at < len(layer) and (layer is oldest or layer[at].may_hold(checksum(start))):
                record = layer[at].get(key, start)
                if record:
                    return record if len(record) > 1 else None
        return None

    def records(self, prefix: str = "") -> Iterator[Record]:
        """Those whose key starts with this, in order."""
        streams = [
            _records(layer[bisect_left(lasts, prefix) :], prefix)
            for layer, lasts in zip(self.layers, self._lasts, strict=True)
        ]
        found = takewhile(lambda record: record[0].startswith(prefix), newest(streams))
        return (record for record in found if len(record) > 1)

    def updated(
        self,
        changes: Iterable[Record],
        count: int,
        directory: str = SCRATCH,
        columns: Columns | None = None,
    ) -> "Table":
        """This table with about `count` sorted changes.

        A layer is merged once those above it are together as large as it is. So there are no more
        layers than the logarithm of the size, and a record is rewritten no more often than that.
        """
        folder, merged = self._folder, 0
        for depth, layer in enumerate(() if folder.dry else self.layers, 1):
            size = sum(segment.summary.records for segment in layer)
            merged, count = depth if count >= size else merged, count + size
        records = newest([changes, *(_records(layer, "") for layer in self.layers[:merged])])
        if merged == len(self.layers):  # nothing is left for a removal to hide
            records = (record for record in records if len(record) > 1)
        open = lru_cache(_MAX_OPEN_SEGMENTS)(folder.open_segment)
        written = write_segments(folder, directory, records, columns)
        new, table = [Segment(folder, summary, open) for summary in written], Table(folder)
        table._use(list(filter(None, [new, *self.layers[merged:]])))
        return table


def segment_names(*tables: Layers) -> set[str]:
    return {summary[0] for layers in tables for layer in layers for summary in layer}


def newest(streams: Iterable[Iterable[Record]]) -> Iterator[Record]:
    """Merge sorted streams. Of records with one key, the earliest stream's counts."""
    last = None
    for record in heapq.merge(*streams, key=itemgetter(0)):
        if record[0] != last:
            last = record[0]
            yield record


def _records(layer: list[Segment], start: str) -> Iterator[Record]:
    return chain.from_iterable(segment.records(start) for segment in layer)
