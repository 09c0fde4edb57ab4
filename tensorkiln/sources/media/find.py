"""The user's paths -> which file each id stands for, and which archives hold more."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.names import (
    CAPTION_SUFFIXES,
    MEDIA_SUFFIXES,
    kind_by_name,
    printable,
    warn_of_unread,
)
from tensorkiln.core.files.paths import absolute, in_bucket
from tensorkiln.core.files.sources import SourceFile, find_files, why_unreadable
from tensorkiln.core.fingerprint import Stamps, stamp, stamps_of
from tensorkiln.core.s3 import inputs
from tensorkiln.core.wording import listing, some
from tensorkiln.sources.formats.parquet import is_parquet, media_column
from tensorkiln.sources.formats.tars import TAR_SUFFIXES, describes_a_tar, is_tar
from tensorkiln.sources.media.lists import Listed, MediaFile, paths_in_parquet, read_list
from tensorkiln.sources.media.settings import MediaSourceSettings
from tensorkiln.tables import TABLE_SUFFIXES, BadRow, Notice, TableError, as_id, as_text
from tensorkiln.tables.records import OR_NAME_ENCODING, place

_TWO_FILES = "Some ids stand for two files. Name a folder above both, or give ids in a table:"
_NOT_READ = "To use them, name a table or an archive itself, or list a picture or video in a table."


@dataclass
class FoundMedia:
    files: list[MediaFile] = field(default_factory=list)
    archives: dict[str, SourceFile] = field(default_factory=dict)
    """By absolute path. Their pictures are not among `files`."""
    lists: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Rows, files and folders that give no id."""
    unread: list[str] = field(default_factory=list)
    """The origins that may hold more than was found."""
    others: list[str] = field(default_factory=list)
    """The files of other kinds."""
    notices: list[str] = field(default_factory=list)


def media_stamps(settings: MediaSourceSettings) -> Stamps:
    """A list is read here too, since the files that it names may change while it does not."""
    found = find_media(settings)
    return (
        stamps_of([*found.lists, *found.archives])
        | {file.path: stamp_or_none(file.path) for file in found.files}
        | dict.fromkeys(found.problems)
    )


def stamp_or_none(path: str) -> str | None:
    try:
        return stamp(path)
    except OSError:  # planning says why, with the other bad files
        return None


def find_media(settings: MediaSourceSettings) -> FoundMedia:
    """When skipping, a list or folder that cannot be read is one of the problems, and no error."""
    found = FoundMedia()
    by_id: dict[str, MediaFile] = {}
    clashes = []
    for path in settings.media:
        if settings.captioned and path.name.lower().endswith(CAPTION_SUFFIXES):
            continue
        for file in _files_at(path, found, settings):
            first = by_id.setdefault(file.id, file)
            if first[:3] != file[:3]:
                clashes.append(f"{file.id!r}: {first.place} and {file.place}")
    if clashes:
        raise InputError(listing(_TWO_FILES, clashes))
    found.files = list(by_id.values())
    if found.others:
        used = {*map(absolute, found.lists), *(file.path for file in found.files)}
        used |= found.archives.keys()
        others = (name for name in found.others if absolute(name) not in used)
        if settings.captioned:
            others = (name for name in others if is_tar(name))
        warn_of_unread(dict.fromkeys(others), (*CAPTION_SUFFIXES, ".json"), _NOT_READ)
    if settings.media_root and not found.lists:
        found.notices.append("--media-root is not used: none of the media is a list.")
    if settings.media_column and not (found.lists or found.archives):
        found.notices.append("--media-column is not used: the media hold no table or archive.")
    return found


def _files_at(path: Path, found: FoundMedia, settings: MediaSourceSettings) -> Iterator[MediaFile]:
    # A table inside a folder is someone's captions or metadata: only a named one is read.
    named = path.name.lower().endswith(TABLE_SUFFIXES) and not os.path.isdir(path)
    suffixes = TABLE_SUFFIXES if named else (*MEDIA_SUFFIXES, *TAR_SUFFIXES, ".parquet")
    search = partial(find_files, [path], suffixes, skip=settings.on_error == "skip")
    files = search(or_none=settings.captioned and len(settings.media) > 1)
    if not (files.files or any(one.lower().endswith(CAPTION_SUFFIXES) for one in files.others)):
        files = search()  # for its error: only a folder of captions may have no pictures
    found.others += files.others
    for location, problem in files.unreachable.items():
        found.problems.append(f"{printable(location)}: {problem}")
        found.unread.append(printable(absolute(location if named else path)))
    tars = {file.location for file in files.files if is_tar(file.location)}
    loose = [f for f in files.files if not (named or f.location in tars or is_parquet(f.location))]
    if loose:  # an archive beside pictures is as likely their backup
        found.others += sorted({f.location for f in files.files} - {f.location for f in loose})
        yield from _named_by_path(loose, absolute(path), found)
        return
    before = len(found.others)
    for file in files.files:
        if file.location in tars:
            found.archives.setdefault(absolute(file.location), file)
        elif not describes_a_tar(file.location, tars):
            yield from _files_in(file, found, settings, named=named)
    if files.files and len(found.others) - before == len(files.files):
        raise InputError(
            f"{printable(str(path))} holds no pictures or videos, and its Parquet files have none "
            "either. If those list paths, name them themselves."
        )


def _named_by_path(files: list[SourceFile], origin: str, found: FoundMedia) -> Iterator[MediaFile]:
    for file in files:
        try:
            id = as_id(file.relative.as_posix() if file.relative else file.path.name)
            path = as_text(absolute(file.path), "path")
        except ValueError:
            name = os.fsencode(file.path).decode(errors="backslashreplace")
            found.problems.append(f"{name}: an id must be short UTF-8 text. Rename the file.")
        else:
            yield MediaFile(id, kind_by_name(id), path, origin)


def _files_in(
    file: SourceFile, found: FoundMedia, settings: MediaSourceSettings, *, named: bool
) -> list[MediaFile]:
    try:
        listed = list(_listed(file, found, settings, named=named))
    except (TableError, OSError) as error:
        found.lists.append(file.path)
        found.problems.append(unreadable_whole(file.path, error, settings))
        found.unread.append(printable(absolute(file.path)))
        return []
    for item in listed:
        if isinstance(item, Notice):
            found.notices.append(_for_media(f"{file.path}: {item.message}"))
        elif isinstance(item, BadRow):
            found.problems.append(_for_media(f"{place(file.path, item.line)}: {item.problem}"))
    files = [item for item in listed if isinstance(item, MediaFile)]
    inputs.look_again(one.path for one in files if in_bucket(one.path))
    if files and not settings.media_root and not any(stamp_or_none(one.path) for one in files):
        found.notices.append(
            f"{file.path}: none of the files that it names exists. If its paths start in another "
            "folder, give that as --media-root."
        )
    return files


def _listed(
    file: SourceFile, found: FoundMedia, settings: MediaSourceSettings, *, named: bool
) -> Iterator[Listed]:
    if is_parquet(file.location) and (column := media_column(file.path, settings.media_column)):
        found.archives.setdefault(absolute(file.location), file)
        if column.others and not settings.media_column:
            yield Notice(f"{some(column.others)} is not used. --media-column would choose it.")
        if column.has_paths:
            found.lists.append(file.path)
            yield from paths_in_parquet(file, column.name, settings.media_root)
    elif named:
        found.lists.append(file.path)
        yield from read_list(file, settings)
    else:
        found.others.append(file.location)


def unreadable_whole(path: Path, error: TableError | OSError, settings: MediaSourceSettings) -> str:
    """The problem of a list or an archive. It is raised, unless such files are skipped."""
    problem = f"{path}: {why_unreadable(error)}" if isinstance(error, OSError) else str(error)
    if settings.on_error != "skip":
        raise InputError(_for_media(problem)) from error
    return _for_media(problem)


def _for_media(message: str) -> str:
    """The commands for pictures have no --encoding."""
    return message.replace(OR_NAME_ENCODING, "")
