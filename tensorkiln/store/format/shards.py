"""A shard: a safetensors file whose header also says what its rows are."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress

from tensorkiln.core.errors import KilnError
from tensorkiln.core.files.headers import (
    ALL_DTYPES,
    Header,
    digest_header,
    parse_header,
    raw_header,
)
from tensorkiln.core.files.records import Json
from tensorkiln.core.formats import require_known_format
from tensorkiln.storage.interface import Bytes, File
from tensorkiln.store.format import format1
from tensorkiln.store.format.folder import ADOPTED, DAMAGE, FORMAT, Folder
from tensorkiln.store.format.rows import Row, Spec, checksum
from tensorkiln.store.format.segments import to_json

SHARD_NAME = re.compile(r"shard-(\d{6,})-([0-9a-f]{16})\.safetensors")
_METADATA_KEY = "tensorkiln"


@dataclass(frozen=True)
class Shard:
    unit: int
    file_bytes: int
    spec: Spec
    check: Json | None
    rows: list[Row]
    encoder: Json
    """How its rows were computed. Empty where all of them were copied or adopted."""


def adoption_record(name: str) -> str:
    return f"{ADOPTED}{name}.json"


def read_header(folder: Folder, name: str) -> Header | None:
    return parse_header(_raw_header(folder, name))


def read_shard(folder: Folder, name: str) -> Shard | None:
    """None where the file is not ours, or its header is not the one that was promised.

    Our own shard's name makes that promise, and an adopted shard's record does.
    """
    ours = SHARD_NAME.fullmatch(name)
    about = {} if ours else folder.record(adoption_record(name))
    if not (ours or about):
        return None
    unit, digest = (int(ours[1]), ours[2]) if ours else (about["unit"], about["header"])
    header = read_header(folder, name)
    if header is None or header.digest != digest:
        return None
    if ours:
        about = json.loads(header.metadata[_METADATA_KEY])
        require_known_format(folder.root / name, about["format"], FORMAT)
    about = format1.upgraded_shard(about)
    spec, rows = Spec.of_json(about), []
    endings = _name_endings(spec)
    for id, (key, source, length, info, sizes, checksums) in about["rows"].items():
        places = zip(endings, checksums, strict=True)
        found = [[header.offset(id + ending), int(digits, 16)] for ending, digits in places]
        rows.append(Row(id, key, source, length, info, sizes, None, unit, name, found))
    return Shard(unit, header.file_bytes, spec, about["check"], rows, about.get("encoder") or {})


def describe_rows(rows: Sequence[tuple[Row, Sequence[Bytes]]]) -> Json:
    """What a shard says about rows with these bytes."""
    return {row.id: [*row[1:6], [f"{checksum(one):016x}" for one in data]] for row, data in rows}


def assemble_shard(
    unit: int, spec: Spec, rows: Sequence[tuple[Row, Sequence[Bytes]]], about: Json
) -> tuple[str, list[Bytes]]:
    """Its name and its bytes. The header has every checksum, so its digest covers the whole file.

    The safetensors library would copy every tensor twice on the way to anything but a path.
    """
    tensors, endings = [], _name_endings(spec)
    for row, data in rows:
        for ending, kind, one in zip(endings, spec.tensors, data, strict=True):
            dtype, shape = ("uint8", [len(one)]) if kind.int8 else (kind.dtype, kind.shape_of(row))
            tensors.append((row.id + ending, ALL_DTYPES[dtype], shape, one))
    tensors.sort(key=lambda tensor: -tensor[1].item_bytes)  # so that each is aligned
    entry = {"format": FORMAT, **vars(spec), **about, "rows": describe_rows(rows)}
    header: Json = {"__metadata__": {_METADATA_KEY: to_json(entry)}}
    end = 0
    for name, stored, shape, one in tensors:
        if name in header:
            raise KilnError(f"The id {name!r} is also the name of a tensor. Give it another.")
        header[name] = {"dtype": stored.code, "shape": shape, "data_offsets": [end, end + len(one)]}
        end += len(one)
    raw = to_json(header).encode(errors="backslashreplace")
    raw += b" " * (-len(raw) % 8)
    parts = [len(raw).to_bytes(8, "little"), raw, *(tensor[3] for tensor in tensors)]
    return f"shard-{unit:06d}-{digest_header(raw)}.safetensors", parts


def read_row(file: File, spec: Spec, row: Row) -> list[bytearray] | None:
    """The bytes of its tensors, or None where any is damaged."""
    data = []
    for kind, (offset, expected) in zip(spec.tensors, row.places, strict=True):
        data.append(file.read(offset, kind.stored_bytes(kind.shape_of(row))))
        if checksum(data[-1]) != expected:
            return None
    return data


def fetch_row(folder: Folder, spec: Spec, row: Row) -> list[bytearray] | None:
    with suppress(FileNotFoundError):
        return read_row(folder.storage.open(row.file), spec, row) if row.file else None
    return None


def mark_damaged(folder: Folder, name: str) -> None:
    """Have the next plan build this shard again. It needs no lease."""
    folder.put(DAMAGE + name, b"")


def marked_damaged(folder: Folder) -> set[str]:
    return set(folder.storage.list(DAMAGE))


def overwritten(folder: Folder, written_ns: dict[str, int]) -> set[str]:
    """A power cut or a broken copy can leave a file of the right size, and nothing in it."""
    published = folder.published_ns()

    def breaks_its_promise(name: str) -> bool:
        ours = SHARD_NAME.fullmatch(name)
        promised = ours[2] if ours else folder.record(adoption_record(name)).get("header")
        return bool(promised) and digest_header(_raw_header(folder, name)) != promised

    newer = [name for name, at in written_ns.items() if at >= published]
    return set(compress(newer, folder.each(breaks_its_promise, newer)))


def unsound_shards(folder: Folder, files: Mapping[str, int]) -> set[str]:
    """Those of these shards that are gone, have another size or header, or are marked."""
    found = {name: one for name, one in folder.shards().items() if files.get(name) == one.size}
    written = {name: one.written_ns for name, one in found.items()}
    return files.keys() - (found.keys() - marked_damaged(folder) - overwritten(folder, written))


def _raw_header(folder: Folder, name: str) -> bytes:
    with suppress(FileNotFoundError):
        return raw_header(folder.storage.open(name).read)
    return b""


def _name_endings(spec: Spec) -> list[str]:
    """What follows the id in each tensor's name."""
    return ["", *(f"\x1f{kind.name}" for kind in spec.tensors[1:])]
