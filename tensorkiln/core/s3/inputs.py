"""Objects as source files. Their stamps come from listings, at a request for each thousand."""

import io
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from tensorkiln.core.errors import KilnError
from tensorkiln.core.s3 import objects
from tensorkiln.core.s3.client import CONNECTIONS, ConditionError
from tensorkiln.core.s3.objects import Facts
from tensorkiln.core.threads import in_order

_READ_BYTES, _SMALL_BYTES = 4 << 20, 1 << 20
_FEW = 3

_seen: dict[str, Facts | None] = {}
"""As the last search found them. Each search looks again."""
_fetched: dict[str, bytes] = {}


def facts_of(url: str) -> Facts | None:
    if url not in _seen:
        _seen[url] = objects.head(url)
    return _seen[url]


def stamp_of(url: str) -> str | None:
    """In the form of a file's. Only a listing has fractions of a second."""
    found = facts_of(url)
    return found and f"{found.size}:{found.etag}:{found.written_ns // 10**9 * 10**9}"


def names_below(prefix: str, *, deep: bool) -> list[str]:
    found = dict(objects.listing(prefix, deep=deep))
    _seen.update((prefix + name, facts) for name, facts in found.items())
    return list(found)


def look_again(urls: Iterable[str]) -> None:
    by_folder = defaultdict(list)
    for url in urls:
        _seen.pop(url, None)
        by_folder[posixpath.dirname(url)].append(url)
    for folder, own in by_folder.items():
        if len(own) > _FEW:
            _seen.update(dict.fromkeys(own))
            names_below(f"{folder}/", deep=False)


def fetching_ahead(locations: Iterable[str]) -> Iterator[None]:
    """One turn for each. In its turn, a small object opens with no request."""

    def fetch(url: str) -> dict[str, bytes]:
        if (found := _seen.get(url)) and found.size <= _SMALL_BYTES:
            with suppress(OSError):  # its reader will say so
                return {url: _Ranges(url, found).readall()}
        return {}

    for fetched in in_order(fetch, locations, CONNECTIONS):
        _fetched.update(fetched)
        try:
            yield
        finally:
            _fetched.clear()


def open_object(url: str) -> BinaryIO:
    """It reads the content that was last seen there, or fails."""
    if (content := _fetched.get(url)) is not None:
        return io.BytesIO(content)
    if (found := facts_of(url)) is None:
        raise FileNotFoundError(2, "No such object", url)
    return io.BufferedReader(_Ranges(url, found), max(1, min(found.size, _READ_BYTES)))


class _Ranges(io.RawIOBase):
    def __init__(self, url: str, facts: Facts) -> None:
        self._url, self._facts, self._position = url, facts, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._facts.size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self._next(self._facts.size)

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _next(self, most: int) -> bytes:
        count = max(0, min(most, self._facts.size - self._position))
        try:
            data = objects.read(self._url, self._position, count, self._facts.etag)
        except ConditionError:
            _seen.pop(self._url, None)
            raise KilnError(f"{self._url} changed while it was being read. Run again.") from None
        self._position += len(data)
        return data
