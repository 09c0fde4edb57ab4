"""Copies of what was read from a bucket, in a local folder that a node's processes share."""

import fcntl
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from tensorkiln.core.files.locks import opened_lock
from tensorkiln.storage.interface import Bytes

_FOLDER = "tensorkiln-1"  # with the format's version. Nothing outside it is touched
_BLOCK = 4096
_SHARE_KEPT = 0.9


@dataclass(frozen=True)
class LocalCopies:
    """Past `limit` bytes, the least recently used go. A damaged one counts as absent."""

    root: Path
    limit: int

    def has(self, key: str) -> bool:
        return os.path.exists(self._path(key))

    def get(self, key: str) -> memoryview | None:
        with suppress(OSError):
            stored = memoryview((path := self._path(key)).read_bytes())
            if stored[:8] == xxhash.xxh3_64_digest(stored[8:]):
                os.utime(path)
                return stored[8:]
        return None

    def put(self, key: str, data: Bytes) -> None:
        path, size = self._path(key), _on_disk(len(data) + 8)
        if size > self.limit:
            return
        with self._count() as total:
            if total[0] + size > self.limit:
                total[0] = self._evict(min(int(_SHARE_KEPT * self.limit), self.limit - size))
            total[0] += size
            # At its full size now, so that an eviction meanwhile counts it.
            path.parent.mkdir(exist_ok=True)
            file = (temporary := path.with_suffix(f".{uuid.uuid4().hex[:8]}")).open("wb")
            file.truncate(len(data) + 8)
        with file, suppress(FileNotFoundError):
            file.writelines([xxhash.xxh3_64_digest(data), data])
            file.flush()
            temporary.replace(path)

    def _path(self, key: str) -> Path:
        name = xxhash.xxh3_128_hexdigest(key.encode())
        return self.root / _FOLDER / name[:2] / name[2:]

    @contextmanager
    def _count(self) -> Iterator[list[int]]:
        """The bytes in the folder. It may run high until the next eviction counts them again."""
        with opened_lock(self.root / _FOLDER / "size") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            stored = re.fullmatch(rb"\d{20}", os.pread(lock, 20, 0))
            yield (total := [int(stored[0]) if stored else self._evict(self.limit)])
            os.pwrite(lock, b"%020d" % total[0], 0)

    def _evict(self, most: int) -> int:
        found = []
        for path in (self.root / _FOLDER).glob("??/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                found.append((status.st_mtime_ns, _on_disk(status.st_size), path))
        total = sum(size for _, size, _ in found)
        for _, size, path in sorted(found):
            if total > most:
                path.unlink(missing_ok=True)
                total -= size
        return total


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK
