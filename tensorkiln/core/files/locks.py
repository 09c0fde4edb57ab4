"""Locks by `flock`: the kernel frees them when their holder dies, so none goes stale.

A forked child keeps its parent's locks, so start process pools by spawn.
"""

import fcntl
import os
import shlex
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path

from tensorkiln.core.errors import KilnError
from tensorkiln.core.progress import log

_POLL_SECONDS = 0.1
_READY = b"!"
_name = ContextVar("name", default="")


@contextmanager
def known_as(name: str) -> Iterator[None]:
    """What waiting writers are told of this one, in place of its command line."""
    _name.set(name)
    try:
        yield
    finally:
        _name.set("")


def this_process() -> str:
    command = _name.get() or shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]])[:300]
    return f"process {os.getpid()} on {socket.gethostname()} ({command})"


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def opened_lock(path: Path) -> Iterator[int]:
    """The lock file's descriptor. Leaving the block frees any lock taken on it."""
    try:
        descriptor = _open(path)
    except FileNotFoundError:  # a failed first run took its folder away just then
        descriptor = _open(path)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _open(path: Path) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)


def holding(path: Path) -> AbstractContextManager[None]:
    """Hold the lock at `path` alone. A writer that has to wait says for whom."""
    return holding_as_team(path, None, lambda: None)


@contextmanager
def holding_as_team(path: Path, team: str | None, first: Callable[[], object]) -> Iterator[None]:
    """Share the lock with the processes that name the same team, and with nobody else.

    The member that finds the lock free runs `first` before any other is let in.
    """
    team = team or uuid.uuid4().hex
    waits = 0
    while True:
        # Opened anew each time, since a holder may delete the file.
        with opened_lock(path) as lock:
            if _enter(path, lock, team, first):
                yield
                return
            holding_team, holder = _holder(lock)
        waits += holding_team != team
        if waits == 2 and holding_team != team:  # by now the holder has written its name
            log.warning("Waiting for %s, held by %s", path, holder or "another process")
        time.sleep(_POLL_SECONDS)


def _enter(path: Path, lock: int, team: str, first: Callable[[], object]) -> bool:
    # The gate makes looking at the holder and joining it one step.
    with opened_lock(path.with_name(f"{path.name}.gate")) as gate:
        try:
            if not try_lock(gate):
                return False
        except OSError as error:
            raise KilnError(
                f"{path} cannot be locked ({error.strerror}), so two writers could mix their work. "
                "Mount the file system with flock support, or choose another folder."
            ) from error
        alone = try_lock(lock)
        if not _is_still_at(lock, path):
            return False
        if alone:
            name = f"{team} {this_process()}\n"
            os.pwrite(lock, b"?" + name.encode(errors="replace"), 0)
            first()
            os.pwrite(lock, _READY, 0)
        # A first member that failed holds the lock for a moment longer than the gate.
        elif _holder(lock)[0] != team or os.pread(lock, 1, 0) != _READY:
            return False
        return try_lock(lock, shared=True)


def _is_still_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _holder(lock: int) -> tuple[str, str]:
    line = os.pread(lock, 4096, len(_READY)).decode(errors="replace").partition("\n")[0]
    team, _, name = line.partition(" ")
    return team, name
