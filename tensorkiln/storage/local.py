"""A folder on a POSIX file system: renames commit, and `flock` leases."""

import fcntl
import mmap
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Self

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files import atomic
from tensorkiln.core.files.locks import holding, holding_as_team, opened_lock, try_lock
from tensorkiln.core.files.paths import require_writable
from tensorkiln.core.fingerprint import stamp_of
from tensorkiln.storage.interface import Bytes, Stat


class LocalFile:
    """Closed when the last reference goes, so never under a thread that is still reading."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self._descriptor)

    def read(self, offset: int, count: int) -> bytearray:
        data = bytearray(count)
        done = self.read_into(offset, memoryview(data))
        return data if done == count else data[:done]

    def read_into(self, offset: int, buffer: memoryview) -> int:
        done = more = os.preadv(self._descriptor, [buffer], offset)
        while more and done < len(buffer):
            more = os.preadv(self._descriptor, [buffer[done:]], offset + done)
            done += more
        return done

    def part(self, offset: int, count: int) -> Bytes:
        return self.read(offset, count)

    def whole(self) -> Bytes:
        if not os.fstat(self._descriptor).st_size:
            return b""
        return memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))


class LocalFolder:
    remote = False

    def __init__(self, root: Path) -> None:
        self._root, self._prefix = root, f"{root}/"
        self._private = root / ".kiln"
        self._staging = self._private / "staging"

    @classmethod
    def temporary(cls) -> Self:
        """A folder that goes with this object."""
        folder = cls(Path(tempfile.mkdtemp(prefix="tensorkiln-")))
        weakref.finalize(folder, shutil.rmtree, folder._root, ignore_errors=True)
        return folder

    def open(self, name: str, *, pin: bool = False) -> LocalFile:
        try:
            descriptor = os.open(self._prefix + name, os.O_RDONLY)
        except NotADirectoryError as error:
            raise FileNotFoundError(*error.args, error.filename) from None
        if pin:
            with suppress(OSError):  # some file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_SH)  # gc holds it only for an instant
        return LocalFile(descriptor)

    def stat(self, name: str) -> Stat | None:
        try:
            return _stat(os.stat(self._prefix + name))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def list(self, folder: str) -> dict[str, Stat]:
        if self._root.is_file():
            raise InputError(f"{self._root} is a file. A cache needs a folder.")
        found = {}
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(self._root / folder) as scan,
        ):
            for entry in scan:
                with suppress(FileNotFoundError):  # deleted beside a caller that has no lease
                    status = entry.stat()
                    found[entry.name + "/" * stat.S_ISDIR(status.st_mode)] = _stat(status)
        return found

    def write(self, name: str, parts: Iterable[Bytes]) -> None:
        self._replace(name, parts, self._staging)

    def swap(self, name: str, old: Bytes | None, new: Bytes) -> bool:
        path = self._root / name
        with opened_lock(self._private / "swap.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (path.read_bytes() if path.exists() else None) != old:
                return False
            # Not in the staging folder, which a new writer may be emptying.
            atomic.remove_temporaries(self._private)
            self._replace(name, [new], self._private)
        return True

    def delete(self, names: Iterable[str]) -> None:
        paths = [path for name in names if os.path.lexists(path := self._root / name)]
        for path in paths:
            path.unlink(missing_ok=True)
        for folder in {path.parent for path in paths}:
            atomic.sync(folder)

    def lease(
        self, name: str, team: str | None = None, first: Callable[[], object] | None = None
    ) -> AbstractContextManager[None]:
        if first is None:
            return holding(self._root / name)
        made = atomic.missing_folders(self._private)

        def tidy_then_first() -> None:
            atomic.remove(self._staging)
            try:
                first()
            except KilnError:  # a first run that was refused leaves no folder behind
                files = (path for path in self._private.rglob("*") if path.is_file())
                if made and all("lock" in path.name for path in files):
                    atomic.abandon(self._private, made)
                raise

        return holding_as_team(self._root / name, team, tidy_then_first)

    @contextmanager
    def try_lease(self, name: str) -> Iterator[bool]:
        path = self._root / name
        if path.exists() and not os.access(path, os.W_OK):
            with path.open("rb") as file:
                yield try_lock(file.fileno())
        else:
            with opened_lock(path) as lock:  # NFS locks alone only what is open for writing
                yield try_lock(lock)

    def require_room(self, count: int) -> None:
        require_writable(self._root)
        atomic.require_space(self._root, count)

    def _replace(self, name: str, parts: Iterable[Bytes], staging: Path) -> None:
        path = self._root / name
        for folder in (path.parent, staging):
            if not folder.is_dir():
                folder.mkdir(parents=True, exist_ok=True)
                atomic.sync(folder.parent)
        with atomic.replacing(path, staging) as temporary, temporary.open("wb") as file:
            file.writelines(parts)


def _stat(status: os.stat_result) -> Stat:
    return Stat(status.st_size, status.st_mtime_ns, stamp_of(status))
