"""Cutting rows into units."""

from collections.abc import Iterator

from tensorkiln.store.format.rows import Row

DEFAULT_SHARD_ROWS = 500
MAX_SHARD_BYTES = 1 << 30
# Dagster spends some 50 ms on a partition, so a very large plan gets larger shards.
_DEFAULT_MAX_UNITS = 2000
# safetensors refuses a header past 100 MB, and escaping a text twice can make it 7 times longer.
_MAX_HEADER_TEXT_BYTES = 12_000_000
_HEADER_BYTES_A_ROW = 50


class UnitCutter:
    """Gives `count` rows their units, in the order asked. Only a lone row can exceed the bounds."""

    def __init__(self, numbers: Iterator[int], shard_size: int | None, count: int) -> None:
        self._numbers, self._unit = numbers, -1
        self._max_rows = shard_size or max(DEFAULT_SHARD_ROWS, -(-count // _DEFAULT_MAX_UNITS))
        self._room = 0, 0, 0

    def unit_for(self, row: Row, size: int) -> int:
        text = len(f"{row.source}{row.id}{row.id}".encode(errors="replace")) + _HEADER_BYTES_A_ROW
        rows, tensor_bytes, text_bytes = self._room
        if not rows or size > tensor_bytes or text > text_bytes:
            self._unit = next(self._numbers)
            rows, tensor_bytes, text_bytes = self._max_rows, MAX_SHARD_BYTES, _MAX_HEADER_TEXT_BYTES
        self._room = rows - 1, tensor_bytes - size, text_bytes - text
        return self._unit
