"""All that the store asks of a disk or a bucket. Names are relative, with `/` between folders."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from tensorkiln.core.errors import KilnError

Bytes = bytes | bytearray | memoryview


class LeaseLostError(KilnError):
    """Another writer took this one for dead. The work can be started again."""


class Stat(NamedTuple):
    size: int
    written_ns: int
    stamp: str
    """Changes whenever the content does."""


class File(Protocol):
    """Threads and forked children may share one."""

    def read(self, offset: int, count: int) -> bytearray:
        """Fewer bytes only where the file ends."""

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """The same, with no copy. Returns the count."""

    def part(self, offset: int, count: int) -> Bytes:
        """The same, in whichever type needs no copy, and so not to be changed."""

    def whole(self) -> Bytes:
        """All of a large file, shared between processes where that is possible."""


class Storage(Protocol):
    remote: bool
    """Whether each call is a request: slow to start, and best made beside others."""

    def open(self, name: str, *, pin: bool = False) -> File:
        """Raises `FileNotFoundError`, here or in reading.

        While a file that was opened with `pin` lives, `try_lease` of its name fails. A storage that
        cannot know of its readers ignores this.
        """

    def stat(self, name: str) -> Stat | None: ...

    def list(self, folder: str) -> dict[str, Stat]:
        """The names directly in it. A subfolder's ends in `/`."""

    def write(self, name: str, parts: Iterable[Bytes]) -> None:
        """Durably, and all or nothing. Only for a holder of the writers' lease."""

    def swap(self, name: str, old: Bytes | None, new: Bytes) -> bool:
        """Write, but only if the file holds `old`, or is absent for None. It needs no lease."""

    def delete(self, names: Iterable[str]) -> None:
        """In this order, and durably. An absent name is no error."""

    def lease(
        self, name: str, team: str | None = None, first: Callable[[], object] | None = None
    ) -> AbstractContextManager[None]:
        """Wait for a lease, which those that name one team share and a dead holder loses.

        The writers' lease has a `first`, which one member runs before any other is let in.
        """

    def try_lease(self, name: str) -> AbstractContextManager[bool]:
        """Take a lease alone, if it is free."""

    def require_room(self, count: int) -> None:
        """Raise what writing this many bytes would, as far as that can be known."""
