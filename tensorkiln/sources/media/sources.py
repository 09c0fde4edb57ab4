"""Media as the store's sources. An archive is a file of the listing, so it is read only once."""

import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.names import Kind, printable
from tensorkiln.core.files.paths import as_path
from tensorkiln.core.fingerprint import (
    Digests,
    digest_json,
    require_unchanged,
    stamp_before_reading,
)
from tensorkiln.core.progress import in_threads, log
from tensorkiln.core.wording import MAX_LISTED_PROBLEMS, listing
from tensorkiln.media.errors import UnreadableError
from tensorkiln.media.formats.identify import kind_of
from tensorkiln.sources.media.archives import Archived, read_archive
from tensorkiln.sources.media.find import find_media, stamp_or_none, unreadable_whole
from tensorkiln.sources.media.lists import MediaFile
from tensorkiln.sources.media.location import copy_group, shown
from tensorkiln.sources.media.settings import MediaSourceSettings
from tensorkiln.store.format.rows import Row
from tensorkiln.store.pipeline import READING_RULES, SourceReport
from tensorkiln.tables import BadRow, TableError
from tensorkiln.tables.records import place

_LOOSE = ""  # in the listing, one file stands for all pictures that are files themselves
_NO_CONTENT = "unreadable"
_MOST_BAD_ROWS = 10_000
_SAME_ID = "Some ids stand for two pictures. Give each its own, or cache their files apart:"


class MediaSources:
    """`copies` are the suffixes of id and key with which each picture is cached."""

    def __init__(
        self, settings: MediaSourceSettings, digests: Digests, copies: Sequence[str] = ("",)
    ) -> None:
        self._settings, self._copies = settings, copies
        self.found = found = find_media(settings)
        for notice in found.notices:
            log.warning("%s", notice)
        self.rules = digest_json([READING_RULES, settings.media_column, copies])
        self.stamps: dict[str, str | None] = {_LOOSE: None}
        self.busy: set[str] = set()
        self.notes: dict[str, Any] = {}
        for path, file in found.archives.items():
            now = stamp_or_none(path)
            self.stamps[path] = f"{now} {file.below}"
            if settings.is_busy(now):
                self.busy.add(path)
        self.files = found.files
        if settings.cutoff:
            self.files = [f for f in self.files if not settings.is_busy(stamp_or_none(f.path))]
        self._without_content: dict[str, str] = {}
        self._keys = list(
            in_threads(lambda f: self._key(f, digests), self.files, "Hashing", len(self.files))
        )
        self._clashes: list[str] = []

    def why_no_content(self, row: Row) -> str | None:
        return self._without_content.get(row.key.partition("@")[0])

    def warn_of_options(self, flags: Mapping[Kind, Sequence[str]]) -> None:
        """Name those that apply to a kind which the media lack. An archive may hold either."""
        for kind, given in flags.items():
            if given and not self.found.archives and not self._has_kind(kind):
                for flag in given:
                    log.warning("%s has no effect: the media hold no %s.", flag, kind)

    def problems(self) -> list[str]:
        """Those found so far, other than in the pictures themselves."""
        notes = filter(None, map(self.notes.get, self.found.archives))
        return [*self.found.problems, *(one for note in notes for one in note["problems"])]

    def in_turn(self, files: list[str]) -> Iterable[str]:
        return files

    def read(self, file: str) -> Iterator[tuple[str, Any]]:
        if file == _LOOSE:
            for one, key in zip(self.files, self._keys, strict=True):
                yield self.group_of(one.id), [one.id, key, one.path, one.origin]
            return
        note: dict[str, Any] = {"problems": [], "notices": [], "bad": False}
        self.notes[file], source = note, self.found.archives[file]
        if file in self.busy:
            self.stamps[file] = None
            return
        try:
            before = stamp_before_reading(source.path)
            for item in read_archive(source, self._settings.media_column):
                if isinstance(item, Archived):
                    yield self.group_of(item.id), item
                elif not isinstance(item, BadRow):
                    note["notices"].append(item.message)
                elif len(note["problems"]) < self._settings.max_skipped + _MOST_BAD_ROWS:
                    note["problems"].append(f"{place(printable(file), item.line)}: {item.problem}")
                else:
                    raise InputError(listing("Reading stopped at too many:", note["problems"]))
            require_unchanged(source.path, before)
        except (TableError, OSError) as error:
            note.update(bad=True, problems=[unreadable_whole(source.path, error, self._settings)])
            self.stamps[file] = None

    def group_of(self, id: str) -> str:
        return copy_group(id)

    def rows(self, items: list[tuple[str, Any]]) -> list[Row]:
        rows: dict[str, Row] = {}
        for file, (id, key, source, *origin) in items:
            if file != _LOOSE and self.notes[file]["bad"]:
                continue
            for copy in self._copies:
                row = Row(id + copy, key + copy, source, origin=origin[0] if origin else file)
                first = rows.setdefault(row.id, row)
                if first is not row and len(self._clashes) < MAX_LISTED_PROBLEMS:
                    self._clashes.append(f"{row.id!r}: {shown(first.source)} and {shown(source)}")
        return list(rows.values())

    def conclude(self, rows: int) -> SourceReport:
        if self._clashes:
            raise InputError(listing(_SAME_ID, self._clashes))
        notices: dict[str, list[str]] = {}
        for path in self.found.archives:
            for notice in self.notes[path]["notices"]:
                notices.setdefault(notice, []).append(printable(path))
        lines = [
            f"{first}{f' (and {len(others):,} more)' if others else ''}: {notice}"
            for notice, (first, *others) in notices.items()
        ]
        if lines:
            log.warning("%s", listing("Parts of the archives are not used:", lines))
        bad = [path for path in self.found.archives if self.notes[path]["bad"]]
        origins = {file.origin for file in self.files} | self.found.archives.keys() - set(bad)
        return SourceReport(self.problems(), [*self.found.unread, *map(printable, bad)], origins)

    def _has_kind(self, kind: Kind) -> bool:
        for file in sorted(self.files, key=lambda file: file.kind != kind):
            with suppress(UnreadableError):
                if as_path(file.path).is_file() and kind_of(as_path(file.path), file.kind) == kind:
                    return True
        return False

    def _key(self, file: MediaFile, digests: Digests) -> str:
        """A file without content gets a key too, so that its id never keeps an older tensor."""
        try:
            if stat.S_ISREG(as_path(file.path).stat().st_mode):
                return f"{file.kind}:{digests.of(as_path(file.path))}"
            reason = "not a file"
        except OSError as error:
            reason = error.strerror or str(error)
        key = f"{_NO_CONTENT}:{digest_json(file.path)}"
        self._without_content[key] = f"{reason} ({file.path})"
        return key
