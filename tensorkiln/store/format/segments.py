"""A segment: an immutable file of sorted records, in pieces that are checked as they are read."""

import json
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from tensorkiln.core.errors import KilnError
from tensorkiln.core.formats import require_known_format
from tensorkiln.core.progress import log
from tensorkiln.storage.interface import Bytes, File
from tensorkiln.store.format.folder import FORMAT, SEGMENTS, Folder
from tensorkiln.store.format.rows import checksum

BLOCK_BYTES = 6 << 10
SEGMENT_BYTES = 32 << 20
_FILTER_BYTES_A_RECORD = 2
_COLUMNS, _FILTER = -2, -1

Record = Sequence[Any]
"""A key and its values. A key alone says that it is removed."""
Columns = Callable[[list[Record]], dict[str, pa.Array]]

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
_from_json = json.JSONDecoder().raw_decode


class DamagedSegmentError(KilnError):
    """A segment cannot be read."""


class SegmentSummary(NamedTuple):
    """What a manifest says of a segment."""

    name: str
    records: int
    first: str
    last: str
    size: int
    index_offset: int
    index_checksum: int


class Segment:
    def __init__(
        self, folder: Folder, summary: SegmentSummary, open: Callable[[str], File]
    ) -> None:
        self.summary, self._folder, self._open = summary, folder, open
        self._last_block: tuple[int, list[Record]] = (-1, [])

    def may_hold(self, key_hash: int) -> bool:
        bits = self._filter
        return bool(bits[(key_hash >> 3) % len(bits)] >> (key_hash & 7) & 1)

    def get(self, key: str, start: bytes) -> Record | None:
        """`start` is `line_start(key)`. Only that line of its block is parsed."""
        block = self._piece(max(bisect_right(self._index[0], key) - 1, 0))
        at = block.find(start)
        if at < 0:
            return None
        line = block[at + 1 : block.find(b"\n", at + 1)]
        record: Record = _from_json(line.decode(errors="surrogatepass"))[0]
        return record

    def records(self, start: str) -> Iterator[Record]:
        keys = self._index[0]
        for number in range(max(bisect_right(keys, start) - 1, 0), len(keys)):
            block = self.block(number)
            yield from block[bisect_left(block, start, key=itemgetter(0)) :]
        if start <= self.summary.first:  # a pass over a whole table holds one index at a time
            self._last_block = -1, []
            vars(self).pop("_index", None)

    def block(self, number: int) -> list[Record]:
        last = self._last_block  # lookups in the order of their keys share it
        if last[0] != number:
            lines = self._piece(number)[1:-1].replace(b"\n", b",")
            last = self._last_block = number, json.loads(b"[" + lines + b"]")
        return last[1]

    def columns(self) -> pa.Table:
        return pa.ipc.open_stream(self._piece(_COLUMNS)).read_all()

    @cached_property
    def _filter(self) -> bytearray:
        return self._piece(_FILTER)

    @cached_property
    def _index(self) -> tuple[list[str], Sequence[int], Sequence[int]]:
        name, _, _, _, size, offset, expected = self.summary
        index = json.loads(self._read(offset, size, expected))
        require_known_format(self._folder.root / name, index["format"], FORMAT)
        return index["keys"], array("Q", index["offsets"]), array("Q", index["checksums"])

    def _piece(self, number: int) -> bytearray:
        _, offsets, checksums = self._index
        number %= len(checksums)
        return self._read(offsets[number], offsets[number + 1], checksums[number])

    def _read(self, start: int, end: int, expected: int) -> bytearray:
        try:
            data = self._open(self.summary.name).read(start, end - start)
        except FileNotFoundError:
            data = bytearray()
        return data if checksum(data) == expected else bytearray(self._copy[start:end])

    @cached_property
    def _copy(self) -> bytes:
        name, path = self.summary.name, self._folder.root / self.summary.name
        data = self._folder.read_copy(name)
        remedy = "Run `tensorkiln cache repair` on the folder"
        if data is None or not is_named(data, name):
            raise DamagedSegmentError(f"{path} is lost or damaged. {remedy}, then try again.")
        log.warning("%s is lost or damaged, so its copy is read. %s.", path, remedy)
        return data


def line_start(key: str) -> bytes:
    return f"\n[{to_json(key)}".encode(errors="surrogatepass")


def is_named(data: Bytes, name: str) -> bool:
    """A segment's name is the digest of its bytes."""
    return name.endswith(f"/{xxhash.xxh3_128_hexdigest(data)}")


def is_sound(folder: Folder, name: str) -> bool:
    with suppress(FileNotFoundError):
        return is_named(folder.storage.open(name).whole(), name)
    return False


def write_segments(
    folder: Folder, directory: str, records: Iterable[Record], columns: Columns | None
) -> Iterator[SegmentSummary]:
    """The records are sorted, and each key comes once."""
    held, lines, size = [], [], 0
    for record in records:
        held.append(record)
        lines.append(to_json(record).encode(errors="surrogatepass"))
        # Short records take more room as objects than as text.
        if (size := size + max(len(lines[-1]), 256)) >= SEGMENT_BYTES:
            yield _write(folder, directory, held, lines, columns)
            held, lines, size = [], [], 0
    if held:
        yield _write(folder, directory, held, lines, columns)


def _write(
    folder: Folder, directory: str, held: list[Record], lines: list[bytes], columns: Columns | None
) -> SegmentSummary:
    sizes = np.fromiter(map(len, lines), np.int64, len(lines))
    _, firsts, blocks = np.unique(np.cumsum(sizes) // BLOCK_BYTES, True, True)
    bounds = zip(firsts.tolist(), [*firsts[1:].tolist(), None], strict=True)
    pieces = [b"\n%b\n" % b"\n".join(lines[start:end]) for start, end in bounds]

    sink = pa.BufferOutputStream()
    if columns:
        table = pa.table(columns(held) | {"block": pa.array(blocks, pa.int32())})
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table)
    hashes = np.fromiter((checksum(line_start(one[0])) for one in held), np.uint64, len(held))
    bits = np.zeros(8 * _FILTER_BYTES_A_RECORD * len(held), bool)
    bits[hashes % np.uint64(len(bits))] = True
    pieces += [sink.getvalue().to_pybytes(), np.packbits(bits, bitorder="little").tobytes()]

    offsets = np.cumsum([0, *map(len, pieces)]).tolist()
    index = {"format": FORMAT, "keys": [held[first][0] for first in firsts], "offsets": offsets}
    pieces.append(json.dumps(index | {"checksums": list(map(checksum, pieces))}).encode())
    data = b"".join(pieces)
    name = directory + xxhash.xxh3_128_hexdigest(data)
    folder.segment_storage.write(name, [data])
    if directory == SEGMENTS:
        folder.put_copy(name, data)
    first, last = held[0][0], held[-1][0]
    return SegmentSummary(
        name, len(held), first, last, len(data), offsets[-1], checksum(pieces[-1])
    )
