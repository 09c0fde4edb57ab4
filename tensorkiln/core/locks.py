"""Locks by `flock`: the kernel frees them when their holder dies, so none goes stale.

A forked child keeps its parent's locks, so start process pools by spawn.
"""

import fcntl
import os
import shlex
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorkiln.core.progress import log

_POLL_SECONDS = 0.1


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def opened_lock(path: Path) -> Iterator[int]:
    """The lock file's descriptor. Leaving the block frees any lock taken on it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def holding(path: Path, *, shared: bool = False) -> Iterator[None]:
    """Hold the lock at `path`. A writer that has to wait says for whom."""
    with opened_lock(path) as descriptor:
        if not try_lock(descriptor, shared=shared):
            time.sleep(_POLL_SECONDS)  # the holder writes its name just after locking
            holder = os.pread(descriptor, 4096, 0).decode(errors="replace").partition("\n")[0]
            log.warning("Waiting for %s, held by %s", path, holder or "another process")
            while not try_lock(descriptor, shared=shared):
                time.sleep(_POLL_SECONDS)
        command = shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]])[:300]
        name = f"process {os.getpid()} on {socket.gethostname()} ({command})\n"
        os.pwrite(descriptor, name.encode(errors="replace"), 0)
        yield
