"""Leases in a bucket: an object names the holders, and counts for as long as one is alive."""

import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace

from tensorkiln.core.errors import KilnError
from tensorkiln.core.files.locks import this_process
from tensorkiln.core.formats import require_known_format
from tensorkiln.core.progress import log
from tensorkiln.core.s3 import objects
from tensorkiln.core.s3.client import ConditionError
from tensorkiln.storage.presence import present

_FOLDER, _FORMAT = ".kiln/leases/", 1
_POLL_SECONDS = 0.1, 1.0


@dataclass(frozen=True)
class _Holders:
    members: list[str] = field(default_factory=list)
    """The first is the one that found it free."""
    team: str | None = None
    ready: bool = False
    name: str = ""
    etag: str | None = None


@contextmanager
def holding(
    prefix: str, name: str, team: str | None, first: Callable[[], object] | None
) -> Iterator[None]:
    url, waits = _url(prefix, name), 0
    with present(prefix) as (presence, member):
        while member not in (found := _read(url)).members:
            if not any(map(presence.is_alive, found.members)):
                wanted = _Holders([member], team, False, this_process(), found.etag)
            elif team and found.team == team and found.ready:
                wanted = replace(found, members=[*found.members, member])
            else:
                if (waits := waits + 1) == 2 and not (team and found.team == team):
                    log.warning("Waiting for %s%s, held by %s", prefix, name, found.name)
                time.sleep(min(_POLL_SECONDS[0] * waits, _POLL_SECONDS[1]))
                continue
            if written := _written(url, wanted):
                found = written
                break
        try:
            if not found.ready and first:
                presence.forget_the_dead()
                first()
            if not found.ready and team:
                found = _changed(url, found, member, lambda now: replace(now, ready=True))
            yield
        finally:
            # The object stays: some servers take a write to a deleted one whatever its condition.
            with suppress(KilnError):  # this member ends with its presence anyway
                _changed(url, found, member, lambda now: replace(now, members=_others(now, member)))


@contextmanager
def claiming(prefix: str, name: str) -> Iterator[bool]:
    url = _url(prefix, name)
    with present(prefix) as (presence, member):
        wanted = _Holders([member])
        if not (held := bool(_written(url, wanted))):
            found = _read(url)
            held = member in found.members or (
                not any(map(presence.is_alive, found.members))
                and bool(_written(url, replace(wanted, etag=found.etag)))
            )
        try:
            yield held
        finally:
            if held:
                with suppress(KilnError):
                    objects.delete(url, presence.confirm)


def _url(prefix: str, name: str) -> str:
    return f"{prefix}{_FOLDER}{name.removeprefix('.kiln/').replace('/', '-')}.lock"


def _others(holders: _Holders, member: str) -> list[str]:
    return [one for one in holders.members if one != member]


def _read(url: str) -> _Holders:
    try:
        content, etag = objects.get(url)
    except FileNotFoundError:
        return _Holders()
    try:
        stored = json.loads(content)
        require_known_format(url, stored["format"], _FORMAT)
        return _Holders(**stored["holders"] | {"etag": etag})
    except (json.JSONDecodeError, UnicodeError, LookupError, TypeError):
        return _Holders(etag=etag)


def _written(url: str, holders: _Holders) -> _Holders | None:
    """Over the state that has its `etag`. No two writes are alike, and so no two ETags."""
    content = {"format": _FORMAT, "holders": asdict(holders), "write": uuid.uuid4().hex}
    condition = {"IfMatch": holders.etag} if holders.etag else {"IfNoneMatch": "*"}
    with suppress(ConditionError, FileNotFoundError):
        etag = objects.put(url, json.dumps(content).encode(), lambda: None, **condition)
        return replace(holders, etag=etag)
    return None


def _changed(
    url: str, found: _Holders, member: str, change: Callable[[_Holders], _Holders]
) -> _Holders:
    while member in found.members:
        if written := _written(url, change(found)):
            return written
        found = _read(url)
    return found
