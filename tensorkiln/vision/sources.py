"""The user's files, folders and tables -> which file each id stands for."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tensorkiln.core.errors import InputError
from tensorkiln.core.sources import SourceFile, find_files
from tensorkiln.core.wording import listing
from tensorkiln.tables import (
    ABSENT,
    TABLE_SUFFIXES,
    BadRow,
    Column,
    Notice,
    as_id,
    as_text,
    read_table,
)
from tensorkiln.tables.records import place
from tensorkiln.vision.preprocessing import Kind

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif")
# Listed in order to be refused by name: ignoring a phone's photos would leave a silent gap.
_UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".jxl")
_KINDS: tuple[Kind, ...] = ("image", "video")
_COLUMNS = [Column((name,), required=False) for name in ("id", *_KINDS)]


class MediaFile(NamedTuple):
    id: str
    kind: Kind
    path: str
    origin: str
    """The table, folder or file that the user named."""
    line: int = 0

    @property
    def place(self) -> str:
        return place(self.origin, self.line) if self.line else self.path


@dataclass
class MediaSources:
    files: list[MediaFile] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Rows and files that cannot have an id."""
    notices: list[str] = field(default_factory=list)


def find_media(paths: Sequence[Path]) -> MediaSources:
    sources = MediaSources()
    by_id: dict[str, MediaFile] = {}
    clashes = []
    for path in paths:
        for file in _files_at(path, sources):
            first = by_id.setdefault(file.id, file)
            if first[:3] != file[:3]:
                clashes.append(f"{file.id!r}: {first.place} and {file.place}")
    if clashes:
        headline = "Some ids stand for two files. Name a folder above both, or give ids in a table:"
        raise InputError(listing(headline, clashes))
    sources.files = list(by_id.values())
    return sources


def _files_at(path: Path, sources: MediaSources) -> Iterator[MediaFile]:
    # A table inside a folder is someone's captions or metadata: only a named one is read.
    if path.name.lower().endswith(TABLE_SUFFIXES) and not path.is_dir():
        for table in find_files([path], TABLE_SUFFIXES):
            sources.tables.append(table.path)
            yield from _files_in_table(table.path, sources)
        return
    for file in find_files([path], (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, *_UNSUPPORTED_SUFFIXES)):
        try:
            yield _named_by_path(file, os.path.abspath(path))
        except ValueError:
            name = os.fsencode(file.path).decode(errors="backslashreplace")
            sources.problems.append(f"{name}: an id must be short UTF-8 text. Rename the file.")


def _named_by_path(file: SourceFile, origin: str) -> MediaFile:
    id = as_id(file.relative.as_posix() if file.relative else file.path.name)
    kind: Kind = "video" if id.lower().endswith(VIDEO_SUFFIXES) else "image"
    return MediaFile(id, kind, as_text(os.path.abspath(file.path), "path"), origin)


def _files_in_table(table: Path, sources: MediaSources) -> Iterator[MediaFile]:
    origin = os.path.abspath(table)
    for item in read_table(table, _COLUMNS):
        if isinstance(item, Notice):
            sources.notices.append(f"{table}: {item.message}")
        elif isinstance(item, BadRow):
            sources.problems.append(f"{place(table, item.line)}: {item.problem}")
        else:
            try:
                yield _named_by_row(item.values, origin, item.line)
            except ValueError as error:
                sources.problems.append(f"{place(table, item.line)}: {error}")


def _named_by_row(values: Sequence[object], table: str, line: int) -> MediaFile:
    id = values[0]
    cells = [cell.strip() if isinstance(cell, str) else cell for cell in values[1:]]
    given = [pair for pair in zip(_KINDS, cells, strict=True) if pair[1] not in (ABSENT, None, "")]
    if len(given) != 1:
        raise ValueError("a row needs a path under either 'image' or 'video'. Give it just one.")
    kind, name = given[0][0], as_text(given[0][1], "path")
    if "://" in name or "\0" in name:
        raise ValueError(f"{name[:80]!r} is not a path. Download the file, and give its path.")
    path = os.path.join(os.path.dirname(table), name)
    return MediaFile(as_id(name if id is ABSENT else id), kind, str(Path(path)), table, line)
