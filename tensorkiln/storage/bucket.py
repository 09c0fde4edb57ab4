"""A prefix in a bucket: conditional writes commit, and objects that name their holders lease."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from tensorkiln.core.s3 import objects
from tensorkiln.core.s3.client import ConditionError
from tensorkiln.storage import leases, presence
from tensorkiln.storage.interface import Bytes, Stat


class RemoteFile:
    """Each read is a request of its own."""

    def __init__(self, url: str) -> None:
        self._url = url

    def read(self, offset: int, count: int) -> bytearray:
        return bytearray(objects.read(self._url, offset, count))

    def read_into(self, offset: int, buffer: memoryview) -> int:
        data = objects.read(self._url, offset, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def part(self, offset: int, count: int) -> Bytes:
        return objects.read(self._url, offset, count)

    def whole(self) -> Bytes:
        return objects.get(self._url)[0]


class Bucket:
    remote = True

    def __init__(self, root: Path) -> None:
        self._prefix = f"{root}/"
        self._confirm = partial(presence.confirm, self._prefix)

    def open(self, name: str, *, pin: bool = False) -> RemoteFile:
        return RemoteFile(self._prefix + name)

    def stat(self, name: str) -> Stat | None:
        found = objects.head(self._prefix + name)
        return found and Stat(*found[:3])

    def list(self, folder: str) -> dict[str, Stat]:
        return {name: Stat(*found[:3]) for name, found in objects.listing(self._prefix + folder)}

    def write(self, name: str, parts: Iterable[Bytes]) -> None:
        objects.put(self._prefix + name, b"".join(parts), self._confirm)

    def swap(self, name: str, old: Bytes | None, new: Bytes) -> bool:
        url, tries = self._prefix + name, list[None]()
        try:
            condition = {"IfNoneMatch": "*"}
            if old is not None:
                content, condition["IfMatch"] = objects.get(url)
                del condition["IfNoneMatch"]
                if content != old:
                    return False
            try:
                objects.put(url, bytes(new), lambda: tries.append(self._confirm()), **condition)
            except ConditionError:  # a second try may have met the success of the first
                return len(tries) > 1 and objects.get(url)[0] == new
        except FileNotFoundError:
            return False
        return True

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            objects.delete(self._prefix + name, self._confirm)

    def lease(
        self, name: str, team: str | None = None, first: Callable[[], object] | None = None
    ) -> AbstractContextManager[None]:
        return leases.holding(self._prefix, name, team, first)

    def try_lease(self, name: str) -> AbstractContextManager[bool]:
        return leases.claiming(self._prefix, name)

    def require_room(self, count: int) -> None:
        """A bucket has no end."""
