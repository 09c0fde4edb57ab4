"""Where things are in a cache, its small records, and the second copy of what must not be lost."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from tensorkiln import storage
from tensorkiln.core.files.records import Json, sealed, unsealed
from tensorkiln.core.s3.client import CONNECTIONS
from tensorkiln.core.threads import in_order
from tensorkiln.storage.copies import LocalCopies
from tensorkiln.storage.interface import Bytes, File, Stat, Storage
from tensorkiln.storage.local import LocalFolder
from tensorkiln.storage.pages import PagedFile

FORMAT = 2
INDEX = "index.json"
HEAD = ".kiln/head.json"
TAGS = ".kiln/tags.json"
VERSIONS = ".kiln/versions/"
SEGMENTS = ".kiln/segments/"
COPIES = ".kiln/copies/"
ADOPTED = ".kiln/adopted/"
DAMAGE = ".kiln/damage/"
LOCK = ".kiln/lock"
PLAN = ".kiln/plan.json"
SCRATCH = ".kiln/scratch/"
WORK = ".kiln/work/"

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Head:
    """The commit."""

    version: str
    next_unit: int = 0
    retired: dict[str, float] = field(default_factory=dict)
    """Version -> when it was replaced."""
    commits: int = 0
    """So that no two heads have the same bytes, which a conditional write goes by."""


@dataclass(frozen=True)
class Folder:
    root: Path
    dry: bool = False
    """Nothing in the cache changes: records are dropped, and segments go to a temporary folder."""
    copies: LocalCopies | None = None
    """For a reader of a bucket."""

    @cached_property
    def storage(self) -> Storage:
        return storage.open_storage(self.root)

    @cached_property
    def segment_storage(self) -> Storage:
        return LocalFolder.temporary() if self.dry else self.storage

    def open_segment(self, name: str) -> File:
        if self.dry and "segment_storage" in vars(self) and self.segment_storage.stat(name):
            return self.segment_storage.open(name)
        file = self.storage.open(name)
        return PagedFile(file, f"{self.root}/{name}", self.copies) if self.storage.remote else file

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like `map`, for work that reads a little. In a bucket, the requests overlap."""
        return in_order(work, items, CONNECTIONS) if self.storage.remote else map(work, items)

    def exists(self, name: str) -> bool:
        return self.storage.stat(name) is not None

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self.storage.open(name).whole())
        except FileNotFoundError:
            return None

    def read_copy(self, name: str) -> bytes | None:
        data = self.read(copy_of(name))
        try:
            return data and pa.CompressedInputStream(pa.BufferReader(data), "zstd").read()
        except (OSError, pa.ArrowException):
            return None

    def put(self, name: str, data: Bytes) -> None:
        """A write that needs no lease."""
        if self.storage.remote and not self.dry:  # it has no staging that a writer could empty
            self.storage.write(name, [data])
            return
        while not (self.dry or self.storage.swap(name, self.read(name), data)):
            pass

    def put_copy(self, name: str, data: bytes) -> None:
        self.put(copy_of(name), pa.compress(data, "zstd", asbytes=True))

    def delete(self, names: Iterable[str]) -> None:
        if not self.dry:
            self.storage.delete(names)

    def names_in(self, folder: str) -> list[str]:
        return [folder + name for name in self.storage.list(folder) if not name.endswith("/")]

    def unseal(self, name: str, data: bytes | None) -> Json:
        return unsealed(data or b"", self.root / name, FORMAT)

    def record(self, name: str) -> Json:
        """Empty where it is absent or damaged."""
        return self.unseal(name, self.read(name))

    def record_or_copy(self, name: str) -> Json:
        return self.record(name) or self.unseal(name, self.read_copy(name))

    def write_record(self, name: str, content: Json, format: int = FORMAT) -> None:
        if not self.dry:
            self.storage.write(name, [sealed(content, format)])

    def head(self) -> Head | None:
        stored = self.record_or_copy(HEAD)
        known = {name: stored[name] for name in stored.keys() & Head.__annotations__}
        return Head(**known) if stored else None

    def current(self) -> str | None:
        head = self.head()
        return head.version if head else None

    def published_ns(self) -> int:
        # A bucket's listing may have fractions of a second that its other answers lack.
        remote = self.storage.remote
        found = self.storage.list(".kiln/").get("head.json") if remote else self.storage.stat(HEAD)
        return found.written_ns if found else 0

    def read_index(self) -> dict[str, str] | None:
        """None where it is absent, or not a map of ids to file names."""
        try:
            index = json.loads(self.read(INDEX) or b"")
        except ValueError:
            return None
        named = isinstance(index, dict) and all(isinstance(name, str) for name in index.values())
        return index if named else None

    def shards(self) -> dict[str, Stat]:
        """Every safetensors file, ours or not."""
        listed = self.storage.list("")
        return {name: found for name, found in listed.items() if name.endswith(".safetensors")}


def copy_of(name: str) -> str:
    return f"{COPIES}{name.rpartition('/')[2]}.zst"
