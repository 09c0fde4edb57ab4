"""Digests say what something holds; stamps say cheaply that a file has not changed."""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from tensorkiln.core.errors import KilnError
from tensorkiln.core.files.paths import absolute, in_bucket
from tensorkiln.core.s3 import inputs

_READ_BYTES = 4 << 20
# File times advance in ticks of the kernel's clock, so two writes within one tick share a stamp.
TICK_SECONDS = 0.02

Stamps = dict[str, str | None]


def digest_json(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def digest_file(path: Path, *, sha256: bool = False) -> str:
    digest = hashlib.sha256() if sha256 else xxhash.xxh3_128()
    buffer = memoryview(bytearray(_READ_BYTES))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def stamp(path: Path | str) -> str | None:
    """Size, mtime and ctime, or None where there is no such file."""
    if in_bucket(path):
        return inputs.stamp_of(str(path))
    try:
        return stamp_of(os.stat(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def changed_at(stamp: str | None) -> float:
    """The ctime, in seconds. It moves with every write and rename, and cannot be set back."""
    return int(stamp.rpartition(":")[2]) / 1e9 if stamp else 0.0


def stamps_of(paths: Iterable[Path | str]) -> Stamps:
    return {absolute(path): stamp(path) for path in paths}


def stamp_before_reading(path: Path) -> str:
    """A stamp that any later write is sure to change."""
    time.sleep(min(TICK_SECONDS, max(0.0, path.stat().st_ctime + TICK_SECONDS - time.time())))
    return stamp(path) or ""


def require_unchanged(path: Path, stamp_then: str | None) -> None:
    if stamp(path) != stamp_then:
        raise KilnError(f"{path} changed while it was being read. Run again once it is complete.")


class Digests:
    """Content digests of files, read again only where the stamp changed.

    `seen` is plain JSON: store it, and pass it as `known` next time.
    """

    def __init__(self, known: Mapping[str, Any] | None = None) -> None:
        self._known = dict(known or {})
        self.seen: dict[str, dict[str, str]] = {}

    def of(self, path: Path, *, sha256: bool = False) -> str:
        name = ("sha256:" if sha256 else "") + absolute(path)
        entry = self._known.get(name)
        if entry is None or entry["stamp"] != stamp(path):
            before = stamp_before_reading(path)
            entry = {"stamp": before, "digest": digest_file(path, sha256=sha256)}
            require_unchanged(path, before)
            self._known[name] = entry
        self.seen[name] = entry
        return str(entry["digest"])
