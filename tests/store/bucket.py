"""A storage in memory with only what a bucket has, for tests that make thousands of caches."""

import threading
import time
import uuid
from contextlib import contextmanager
from unittest.mock import patch

import xxhash

from tensorkiln.core.progress import log
from tensorkiln.storage.interface import Stat


class Objects:
    """The server: whole objects by key, and a write that can be made conditional."""

    def __init__(self):
        self._objects, self._one_at_a_time = {}, threading.Lock()

    def get(self, key):
        return self._objects.get(key, (None, 0))

    def keys(self, prefix):
        return sorted(key for key in list(self._objects) if key.startswith(prefix))

    def put(self, key, data, *, only_over=...):
        with self._one_at_a_time:
            if only_over is not ... and self.get(key)[0] != only_over:
                return False
            self._objects[key] = bytes(data), time.time_ns()
            return True

    def delete(self, key):
        self._objects.pop(key, None)


class RemoteFile:
    """Each read is a request of its own, so a deleted object is gone at once."""

    def __init__(self, objects, key):
        self._objects, self._key = objects, key

    def whole(self):
        if (data := self._objects.get(self._key)[0]) is None:
            raise FileNotFoundError(self._key)
        return data

    def read(self, offset, count):
        return bytearray(self.whole()[offset : offset + count])

    part = read

    def read_into(self, offset, buffer):
        data = self.read(offset, len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Bucket:
    remote = False

    def __init__(self, objects, root):
        self._objects, self._prefix = objects, f"{root}/"

    def open(self, name, *, pin=False):
        return RemoteFile(self._objects, self._prefix + name)

    def stat(self, name):
        data, written = self._objects.get(self._prefix + name)
        return None if data is None else Stat(len(data), written, xxhash.xxh3_64_hexdigest(data))

    def list(self, folder):
        found, start = {}, self._prefix + folder
        for key in self._objects.keys(start):
            name, slash, _ = key.removeprefix(start).partition("/")
            found[name + slash] = Stat(0, 0, "") if slash else self.stat(folder + name)
        return {name: stat for name, stat in found.items() if stat}

    def write(self, name, parts):
        self._objects.put(self._prefix + name, b"".join(parts))

    def swap(self, name, old, new):
        return self._objects.put(self._prefix + name, new, only_over=old)

    def delete(self, names):
        for name in list(names):
            self._objects.delete(self._prefix + name)

    @contextmanager
    def lease(self, name, team=None, first=None):
        """For one process, and so for no team."""
        while True:
            with self.try_lease(name) as held:
                if held:
                    if first:
                        first()
                    yield
                    return
            log.warning("Waiting for %s, held by process", name)
            time.sleep(0.01)

    @contextmanager
    def try_lease(self, name):
        key = f"leases/{self._prefix}{name}"
        held = self._objects.put(key, uuid.uuid4().bytes, only_over=None)
        try:
            yield held
        finally:
            if held:
                self._objects.delete(key)

    def require_room(self, count):
        """A bucket has no end."""


@contextmanager
def in_a_bucket():
    """Every cache that is opened meanwhile is in one new bucket."""
    objects = Objects()
    with patch("tensorkiln.storage.open_storage", lambda root: Bucket(objects, root)):
        yield
