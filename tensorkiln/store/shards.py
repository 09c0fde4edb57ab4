"""One shard file: writing it, and reading its header and rows."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.core.atomic import follow_umask
from tensorkiln.core.errors import KilnError
from tensorkiln.core.formats import require_known_format
from tensorkiln.core.headers import read_header
from tensorkiln.core.records import Json
from tensorkiln.store.folder import FORMAT, Folder
from tensorkiln.store.rows import Row, checksum

if TYPE_CHECKING:
    from torch import Tensor

SHARD_NAME = re.compile(r"shard-(\d{6,})-([0-9a-f]{16})\.safetensors")
_METADATA_KEY = "tensorkiln"


@dataclass(frozen=True)
class Place:
    file: str
    offset: int
    checksum: int


@dataclass(frozen=True)
class Shard:
    name: str
    unit: int
    file_bytes: int
    about: dict[str, Any]
    """The identity, the layout, how it was encoded, and its check."""
    rows: list[tuple[Row, Place]]

    def records(self) -> list[Json]:
        """Its rows, each with its place and its unit."""
        return [vars(row) | vars(place) | {"unit": self.unit} for row, place in self.rows]


def read_shard(path: Path) -> Shard | None:
    """None where the file is not ours, or its header is not the one that was promised.

    Our own shard's name makes that promise, and an adopted shard's record does.
    """
    name = SHARD_NAME.fullmatch(path.name)
    about = {} if name else Folder(path.parent).record(f"adopted/{path.name}")
    if not (name or about):
        return None
    unit, digest = (int(name[1]), name[2]) if name else (about.pop("unit"), about.pop("header"))
    header = read_header(path)
    if header is None or header.digest != digest:
        return None
    if name:
        about = json.loads(header.metadata[_METADATA_KEY])
        require_known_format(path, about.pop("format"), FORMAT)
    rows = [
        (
            Row(id, row["key"], row["source"], row["length"], row.get("info")),
            Place(path.name, header.offset(id), int(row["checksum"], 16)),
        )
        for id, row in about.pop("rows").items()
    ]
    return Shard(path.name, unit, header.file_bytes, about, rows)


def describe_row(row: Row, data: Any) -> dict[str, Any]:
    """What a shard says about a row with these bytes."""
    facts = {name: value for name, value in vars(row).items() if name != "id" and value is not None}
    return facts | {"checksum": f"{checksum(data):016x}"}


def write_shard(
    temporary: Path, unit: int, rows: Sequence[tuple[Row, Tensor]], about: dict[str, Any]
) -> str:
    """Write the file and return its name. The header has every checksum, so it names the bytes."""
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    tensors, described = {}, {}
    for row, tensor in rows:
        # safetensors refuses tensors that share memory, as a batch's rows and repeats do.
        own = tensors[row.id] = tensor.clone(memory_format=torch.contiguous_format)
        described[row.id] = describe_row(row, own.view(-1).view(torch.uint8).numpy())
    entry = json.dumps({"format": FORMAT, **about, "rows": described}, ensure_ascii=False)
    try:
        save_file(tensors, temporary, {_METADATA_KEY: entry})
    except SafetensorError as error:
        if found := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(temporary)) from error
        raise KilnError(f"Could not write the shard of unit {unit}: {error}") from error
    follow_umask(temporary)
    header = read_header(temporary)
    if header is None:
        raise KilnError(f"{temporary} does not read back. Check the disk and run again.")
    return f"shard-{unit:06d}-{header.digest}.safetensors"


def read_bytes(descriptor: int, offset: int, count: int) -> bytearray | None:
    """None where the file ends too soon."""
    data = bytearray(count)
    done = os.preadv(descriptor, [data], offset)
    while done < count:
        more = os.preadv(descriptor, [memoryview(data)[done:]], offset + done)
        if not more:
            return None
        done += more
    return data


def read_checked(root: Path, place: Place, count: int) -> bytearray | None:
    """A row's bytes, or None where they are lost or damaged."""
    try:
        with (root / place.file).open("rb", buffering=0) as file:
            data = read_bytes(file.fileno(), place.offset, count)
    except FileNotFoundError:
        return None
    return data if data is not None and checksum(data) == place.checksum else None


def is_finite(tensor: Tensor) -> bool:
    # Much faster than `isfinite`, and a NaN or an infinity shows in an extreme.
    return not tensor.numel() or bool(tensor.abs().max() < float("inf"))


def as_tensor(data: bytearray, dtype: str, shape: tuple[int, ...]) -> Tensor:
    import torch

    kind = getattr(torch, dtype)
    # With no template, many tokenizers give the empty prompt no tokens at all.
    return (
        torch.frombuffer(data, dtype=kind).view(shape) if data else torch.empty(shape, dtype=kind)
    )
