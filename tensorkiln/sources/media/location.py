"""A row's source: a file's path, or a place within an archive.

    /data/0.tar//000123.jpg@1536+20480     the member's name, its first byte and its size
    /data/0.parquet//image@000000017       the column, and the row from 1

No path that we store has two slashes in a row, except at its start.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from tensorkiln.core.errors import KilnError
from tensorkiln.core.files.members import Member, Readable
from tensorkiln.core.files.paths import as_path, in_bucket
from tensorkiln.core.fingerprint import Digests
from tensorkiln.core.s3 import objects
from tensorkiln.media.errors import UnreadableError
from tensorkiln.sources.formats.parquet import read_cell
from tensorkiln.sources.formats.tars import TarMember
from tensorkiln.store.format.rows import Row
from tensorkiln.tables import TableError

_GONE = (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)


def in_tar(tar: str, part: TarMember) -> str:
    return f"{tar}//{part.name}@{part.start}+{part.size}"


def in_parquet(file: str, column: str, line: int) -> str:
    return f"{file}//{column}@{line:09d}"  # so that sources sort as the rows lie


def archive_of(source: str) -> str:
    return _split(source)[0]


def is_archived(source: str) -> bool:
    return "//" in source[_start(source) :]


def shown(source: str) -> str:
    """For messages."""
    if not is_archived(source):
        return source
    archive, name, start, size = _split(source)
    return f"{archive}, row {start}" if size is None else f"{archive}, {name} at byte {start:,}"


def file_of(row: Row) -> tuple[str, str]:
    """The same for all copies of a picture. A GIF may be listed as an image and as a video."""
    return row.source, row.key.partition("@")[0]


def copy_suffix(row: Row) -> str:
    """Such as `@512@mirrored`. It ends both the id and the key."""
    return "".join(row.key.partition("@")[1:])


def copy_group(id: str) -> str:
    """The same for all ids that may clash, since a file may be called as another's copy is."""
    return re.sub(r"(@(\d+(x\d+)?|mirrored))+\Z", "", id)


def member_digest(content: bytes) -> str:
    """The same as that of a file with this content."""
    return xxhash.xxh3_128_hexdigest(content)


def content_of(source: str) -> Readable:
    """What is in a bucket is fetched whole, in one request."""
    try:
        if not is_archived(source):
            remote = in_bucket(source)
            return Member(source, objects.get(source)[0]) if remote else Path(source)
        archive, name, start, size = _split(source)
        if size is None:
            return Member(shown(source), read_cell(as_path(archive), name, start) or b"")
        if in_bucket(archive):
            return Member(shown(source), objects.read(archive, start, size))
        with open(archive, "rb") as file:
            return Member(shown(source), TarMember(name, start, size).read(file))
    except _GONE as error:
        raise UnreadableError(error.strerror) from None
    except TableError as error:
        raise UnreadableError(error.problem) from None


@contextmanager
def holding_content(source: str, key: str, digests: Digests) -> Iterator[Readable]:
    """Whatever the block reads is the content that the key stands for."""
    content = content_of(source)

    def require_content() -> None:
        try:
            if isinstance(content, Member):
                digest = member_digest(content.content)
            else:
                digest = digests.of(content)
        except _GONE as error:
            raise UnreadableError(error.strerror) from None
        if digest != key.partition(":")[2].partition("@")[0]:
            raise KilnError(
                f"{content} has changed since it was planned. Run again, with it among the media."
            )

    require_content()
    yield content
    if isinstance(content, Path):
        require_content()


def _start(source: str) -> int:
    return len("s3://") if in_bucket(source) else 1


def _split(source: str) -> tuple[str, str, int, int | None]:
    at = source.index("//", _start(source))
    name, _, place = source[at + 2 :].rpartition("@")
    start, _, size = place.partition("+")
    return source[:at], name, int(start), int(size) if size else None
