"""The header of a safetensors file, which says where each tensor lies. The library does not."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import xxhash


class StoredDtype(NamedTuple):
    code: str
    item_bytes: int


DTYPES = {
    "float64": StoredDtype("F64", 8),
    "float32": StoredDtype("F32", 4),
    "bfloat16": StoredDtype("BF16", 2),
    "float16": StoredDtype("F16", 2),
    "int64": StoredDtype("I64", 8),
    "int32": StoredDtype("I32", 4),
    "int16": StoredDtype("I16", 2),
    "int8": StoredDtype("I8", 1),
    "uint8": StoredDtype("U8", 1),
    "bool": StoredDtype("BOOL", 1),
}
"""By torch's name."""
DTYPE_OF_CODE = {stored.code: name for name, stored in DTYPES.items()}
FLOATS = {name for name in DTYPES if "float" in name}
ALL_DTYPES = DTYPES | {
    "complex64": StoredDtype("C64", 8),
    "float8_e4m3fn": StoredDtype("F8_E4M3", 1),
    "float8_e5m2": StoredDtype("F8_E5M2", 1),
    "uint64": StoredDtype("U64", 8),
    "uint32": StoredDtype("U32", 4),
    "uint16": StoredDtype("U16", 2),
}
"""With those that a cache can hold, and that no model's plain weights have."""

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


@dataclass(frozen=True)
class Header:
    tensors: dict[str, Any]
    metadata: dict[str, str]
    data_start: int
    digest: str

    def offset(self, name: str) -> int:
        return int(self.data_start + self.tensors[name]["data_offsets"][0])

    @property
    def file_bytes(self) -> int:
        ends = (tensor["data_offsets"][1] for tensor in self.tensors.values())
        return int(self.data_start + max(ends, default=0))


def read_header(path: Path) -> Header | None:
    """None where the file is absent or its header is damaged."""
    try:
        with path.open("rb") as file:
            return parse_header(raw_header(lambda _, count: file.read(count)))
    except FileNotFoundError:
        return None


def raw_header(read: Callable[[int, int], bytes | bytearray]) -> bytes:
    """`read` takes an offset and a count."""
    length = int.from_bytes(read(0, _LENGTH_BYTES), "little")
    return bytes(read(_LENGTH_BYTES, length)) if length <= _MAX_HEADER_BYTES else b""


def parse_header(raw: bytes) -> Header | None:
    try:
        tensors = json.loads(raw)
        metadata = tensors.pop("__metadata__", None) or {}
    except (ValueError, AttributeError, TypeError):
        return None
    return Header(tensors, metadata, _LENGTH_BYTES + len(raw), digest_header(raw))


def digest_header(raw: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(raw)
