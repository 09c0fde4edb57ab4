"""Whether a writer in a bucket is alive. A bucket has no locks that die with their holder.

Each process rewrites one small object every few seconds. Whoever finds that too old empties it
with a conditional write, and its owner, should it only have stalled, then writes nothing more. On
the same machine a lock on a local file says at once that the owner is dead.
"""

import os
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tensorkiln.core.background import in_thread
from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files.locks import opened_lock, try_lock
from tensorkiln.core.s3 import objects
from tensorkiln.core.s3.client import ConditionError, RefusedError
from tensorkiln.storage.interface import LeaseLostError

SILENCE_SECONDS = 10.0
"""A writer that has been silent for so long counts as dead."""
_FOLDER = ".kiln/writers/"
_FORGOTTEN_SECONDS = 86_400

_own: dict[tuple[int, str], "Presence"] = {}
_entering = threading.RLock()


class Presence:
    """This process, for as long as it holds or awaits any lease below one prefix."""

    def __init__(self, prefix: str) -> None:
        self.token, self.members = uuid.uuid4().hex, set[str]()
        self._prefix, self._url = prefix, f"{prefix}{_FOLDER}{self.token}"
        self._beating, self._lost, self._stop = threading.Lock(), False, ExitStack()

    def confirm(self) -> None:
        """Before each change to the bucket."""
        if self._lost or time.time() - self._heard > SILENCE_SECONDS / 2:
            self._beat()

    def is_alive(self, member: str) -> bool:
        token = member.partition(".")[0]
        if token == self.token:
            return member in self.members
        url = f"{self._prefix}{_FOLDER}{token}"
        if _died_here(token):
            objects.delete(url)
            _local_sign(token).unlink(missing_ok=True)
            return False
        if not (found := objects.head(url)) or not found.size:
            return False
        if found.age > SILENCE_SECONDS:
            with suppress(ConditionError, FileNotFoundError):
                objects.put(url, b"", IfMatch=found.etag)
                return False
        return True

    def forget_the_dead(self) -> None:
        """Not sooner, since some servers let a conditional write bring a deleted object back."""
        for name, found in objects.listing(self._prefix + _FOLDER):
            if time.time() - found.written_ns / 1e9 > 2 * _FORGOTTEN_SECONDS:
                objects.delete(self._prefix + _FOLDER + name)

    def _start(self) -> None:
        with ExitStack() as undo:
            try_lock(undo.enter_context(opened_lock(sign := _local_sign(self.token))))
            undo.callback(sign.unlink, missing_ok=True)
            self._heard = time.time()
            self._etag = objects.put(self._url, self._news())
            undo.callback(self._leave)
            self._require_conditions()
            undo.enter_context(in_thread(self._keep_beating))
            self._stop = undo.pop_all()

    def _require_conditions(self) -> None:
        for condition in ({"IfNoneMatch": "*"}, {"IfMatch": f'"{"0" * 32}"'}):
            try:
                objects.put(self._url, b"unconditional", lambda: None, **condition)
            except ConditionError:
                continue
            except RefusedError as error:
                if error.code != "NotImplemented":
                    raise
            raise InputError(
                f"{self._prefix}: this server ignores conditional writes (If-Match and "
                "If-None-Match), so two writers could undo each other's work. Upgrade it, or build "
                "on a disk and upload the folder with another tool: reading needs none."
            )

    def _keep_beating(self, ended: threading.Event) -> None:
        while not (ended.wait(SILENCE_SECONDS / 4) or self._lost):
            with suppress(KilnError):  # the next change tries again, and reports it
                self._beat()

    def _beat(self) -> None:
        with self._beating:
            started, news = time.time(), self._news()
            self._lost |= started - self._heard > _FORGOTTEN_SECONDS
            try:
                self._etag = (
                    self._etag if self._lost else objects.put(self._url, news, IfMatch=self._etag)
                )
            except ConditionError:  # perhaps only by an earlier try of its own
                content, self._etag = objects.get(self._url)
                self._lost = not content
                started = started if content == news else self._heard
            except FileNotFoundError:
                self._lost = True
            if self._lost:
                raise LeaseLostError(
                    f"This process was silent for over {SILENCE_SECONDS:g} s, and another writer "
                    f"took over {self._prefix}. Run again: finished work is kept."
                )
            self._heard = started

    def _news(self) -> bytes:
        return f"{self.token} {time.time_ns()}".encode()

    def _leave(self) -> None:
        with suppress(KilnError):
            objects.delete(self._url)


@contextmanager
def present(prefix: str) -> Iterator[tuple[Presence, str]]:
    """With a name for one holder of one lease."""
    key = os.getpid(), prefix
    with _entering:
        if not (presence := _own.get(key)):
            presence = Presence(prefix)
            presence._start()
            _own[key] = presence
        presence.members.add(member := f"{presence.token}.{uuid.uuid4().hex[:8]}")
    try:
        yield presence, member
    finally:
        with _entering:
            presence.members.discard(member)
            if not presence.members:
                _own.pop(key)._stop.close()


def confirm(prefix: str) -> None:
    if presence := _own.get((os.getpid(), prefix)):
        presence.confirm()


def _local_sign(token: str) -> Path:
    return Path(tempfile.gettempdir(), f"tensorkiln-writer-{uuid.UUID(token).hex}")


def _died_here(token: str) -> bool:
    with suppress(OSError), _local_sign(token).open("r+b") as file:
        return try_lock(file.fileno())
    return False
