"""Paths as users give them: on a disk, or in a bucket."""

import errno
import os
import posixpath
import re
import stat
from pathlib import Path, PosixPath
from typing import Any, Self

from tensorkiln.core.errors import InputError
from tensorkiln.core.s3 import inputs

# `Path` has already made one slash of the two.
_URL = re.compile(r"([a-z][a-z0-9+.-]+):(?:/|$)(.*)", re.IGNORECASE)
_S3 = "s3://"


class BucketPath(PosixPath):
    """`s3://bucket/key`, with the few calls that readers of sources make."""

    def __str__(self) -> str:
        return _S3 + "/".join(self.parts[1:])

    def absolute(self) -> Self:
        return self

    def open(self, *_: Any, **__: Any) -> Any:
        return inputs.open_object(str(self))

    def stat(self, **_: Any) -> os.stat_result:
        if (found := inputs.facts_of(str(self))) is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        return os.stat_result((stat.S_IFREG, 0, 0, 1, 0, 0, found.size, 0, 0, 0))

    def is_file(self, **_: Any) -> bool:
        return inputs.facts_of(str(self)) is not None


def in_bucket(location: str | os.PathLike[str]) -> bool:
    return os.fspath(location).startswith(_S3)


def as_path(location: str | os.PathLike[str]) -> Path:
    text = os.fspath(location)
    return BucketPath(text) if text.startswith("s3:/") else Path(text)


def absolute(location: str | os.PathLike[str]) -> str:
    text = os.fspath(location)
    return _S3 + posixpath.normpath(text[len(_S3) :]) if in_bucket(text) else os.path.abspath(text)


def any_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded, which a shell leaves alone in `--out=~/cache`."""
    path = Path(path)
    if "\0" in str(path):
        raise InputError(f"{str(path)!r} holds a null character, which no path can. Remove it.")
    if not (url := _URL.fullmatch(str(path))):
        return Path(os.path.expanduser(path))
    if url[1].lower() != "s3" or not url[2]:
        shown = url[2].partition("?")[0].rpartition("@")[2]  # the rest may hold a credential
        raise InputError(
            f"{url[1]}://{shown} is a URL, and tensorkiln takes only local "
            "paths and s3://bucket/prefix. For another store that speaks S3, set AWS_ENDPOINT_URL."
        )
    if re.search("[:@]", url[2].partition("/")[0]):  # it may hold a key, so it is not shown
        raise InputError(
            "An s3:// URL starts with the bucket's name. Give the server as AWS_ENDPOINT_URL, and "
            "the credentials as AWS_ACCESS_KEY_ID and its secret, or as AWS_PROFILE."
        )
    return BucketPath(absolute(_S3 + url[2]))


def local_path(path: str | os.PathLike[str]) -> Path:
    if in_bucket(path := any_path(path)):
        raise InputError(
            f"{path} is in a bucket, and this has to be on a disk. Copy it here; for what "
            "tensorkiln published there, use `tensorkiln cache copy`."
        )
    return path


def output_path(path: str | os.PathLike[str]) -> Path:
    """A place that we write to. Its name goes into records and libraries that need UTF-8."""
    path = any_path(path)
    whole = os.fsencode(absolute(path))
    try:
        whole.decode()
    except UnicodeDecodeError:
        shown = whole.decode(errors="backslashreplace")
        raise InputError(f"The path {shown} is not UTF-8. Rename it, or choose another.") from None
    return path


def workplace(path: Path) -> Path:
    """Where a folder that is bound for a bucket is built. `destination` is the inverse."""
    return _workplaces().joinpath(*path.parts[1:]) if in_bucket(path) else path


def destination(folder: Path) -> Path | None:
    inside = folder.is_relative_to(root := _workplaces()) and folder != root
    return BucketPath(_S3, folder.relative_to(root)) if inside else None


def _workplaces() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tensorkiln", "s3")


def require_target(path: Path) -> None:
    """A link that leads nowhere is not the same as no file."""
    if path.is_symlink() and not path.exists():
        raise InputError(
            f"{path} is a link to {path.readlink()}, which is not there. Mount or restore that, "
            "or remove the link."
        )


def require_writable(folder: Path) -> None:
    """For a dry run: a real one finds out by trying. The folder need not exist yet."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, so it can hold nothing. Choose another folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(nearest))
