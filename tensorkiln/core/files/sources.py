"""Which files the user's paths, folders and globs stand for."""

import fnmatch
import os
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.bucket_search import WILDCARD, search_bucket
from tensorkiln.core.files.names import is_clutter, is_file_name, printable
from tensorkiln.core.files.paths import as_path, in_bucket
from tensorkiln.core.wording import listing

# What tensorkiln publishes that could pass for an input -> what shows, in `.kiln`, that it did.
_OUTPUTS = {"index.json": "head.json", "manifest.json": "records", "report": "records"}


class SourceFile(NamedTuple):
    """Holds strings: a million `Path` objects take longer to make than their files to list."""

    location: str
    below: str | None = None

    @property
    def path(self) -> Path:
        return as_path(self.location)

    @property
    def relative(self) -> Path | None:
        """The path below the folder that was given; None if named directly or by a glob."""
        return None if self.below is None else Path(self.below)


@dataclass
class FoundFiles:
    files: list[SourceFile] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    """The files that were found too, and are not of a wanted kind."""
    unreachable: dict[str, str] = field(default_factory=dict)
    """Each folder or link that may hold inputs and cannot be looked into -> the problem."""


def find_files(
    paths: Sequence[Path],
    suffixes: Collection[str],
    *,
    skip: bool = False,
    or_none: bool = False,
    further: Callable[[list[SourceFile], Iterable[SourceFile]], list[SourceFile]] | None = None,
) -> FoundFiles:
    """Each file once, in the order given. A file that is named directly may have any suffix.

    What is unreachable is an error unless `skip` is set, and so is a path that matches nothing
    unless `or_none` is.
    `further` gets one path's files with and without these suffixes, and picks more of the latter.
    """
    endings = tuple(suffix.lower() for suffix in suffixes)
    found: dict[str, SourceFile] = {}
    others: dict[str, SourceFile] = {}
    unreachable: dict[str, str] = {}
    problems = []
    for path in paths:
        search = _Search(endings)
        search.expand(path)
        if further and (picked := set(further([*search.found.values()], search.others.values()))):
            search.found |= {name: file for name, file in search.others.items() if file in picked}
        for identity, file in search.found.items():
            found.setdefault(identity, file)
        others |= search.others
        unreachable |= search.unreachable
        if not (search.found or search.unreachable or or_none):
            problems.append(f"{printable(str(path))}: {_why_nothing(path, endings)}")
    if problems:
        raise InputError(problems[0] if len(problems) == 1 else listing("No files at:", problems))
    if unreachable and not skip:
        headline = "Some inputs cannot be listed. Restore them, or go on with --on-error skip:"
        lines = [f"{printable(location)}: {problem}" for location, problem in unreachable.items()]
        raise InputError(listing(headline, lines))
    unwanted = [file.location for identity, file in others.items() if identity not in found]
    return FoundFiles(list(found.values()), unwanted, unreachable)


class _Search:
    """For one path. `glob` and `Path.glob` would take a folder that they cannot list as empty."""

    def __init__(self, endings: tuple[str, ...]) -> None:
        self.endings = endings
        self.found: dict[str, SourceFile] = {}
        self.others: dict[str, SourceFile] = {}
        self.unreachable: dict[str, str] = {}
        # By real path, so that no tangle of links is followed in circles.
        self._visited: set[tuple[str, tuple[str, ...]]] = set()

    def expand(self, path: Path) -> None:
        if in_bucket(path):
            for url, below, named in search_bucket(path):
                wanted = named or url.lower().endswith(self.endings)
                if wanted and "//" in url.removeprefix("s3://"):
                    self.unreachable[url] = "its key has two slashes in a row. Rename it."
                    continue
                (self.found if wanted else self.others)[url] = SourceFile(url, below)
            return
        # The part that exists is taken literally: a project may live in `runs [old]/`.
        root = next((part for part in (path, *path.parents) if os.path.lexists(part)), Path())
        if not (mode := self._mode(str(root))):
            return
        if root != path:
            if stat.S_ISDIR(mode):
                self._glob(root, path.relative_to(root).parts)
        elif stat.S_ISDIR(mode):
            self._walk(str(path), "")
        elif stat.S_ISREG(mode):
            self.found[_identity(path)] = SourceFile(str(path))

    def _walk(self, folder: str, below: str) -> None:
        if not (real := self._first_visit(folder)):
            return
        for entry in self._entries(folder):
            if is_clutter(entry.name):
                continue
            if self._is_folder(entry):
                self._walk(entry.path, f"{below}{entry.name}/")
            else:
                file = SourceFile(entry.path, below + entry.name)
                self._add(entry, f"{real}/{entry.name}", file)

    def _glob(self, root: Path, parts: tuple[str, ...]) -> None:
        # `**/*` matches the files of each folder that it matches.
        whole_folders = "**" not in parts or not WILDCARD.search(parts[-1])
        for match, entry in sorted(self._matches(root, parts), key=lambda pair: pair[0]):
            if not (self._is_folder(entry) if entry else os.path.isdir(match)):
                self._add(entry or match, _identity(match), SourceFile(str(match)))
            elif whole_folders:
                self._walk(str(match), "")

    def _matches(
        self, folder: Path, parts: tuple[str, ...]
    ) -> Iterator[tuple[Path, os.DirEntry[str] | None]]:
        if not self._first_visit(str(folder), parts):
            return
        part, rest = parts[0], parts[1:]
        if part == "**":
            entries = self._entries(str(folder))
            if str(folder) not in self.unreachable:
                yield from self._matches(folder, rest or ("*",))
            for entry in entries:
                if not is_clutter(entry.name) and self._is_folder(entry):
                    yield from self._matches(folder / entry.name, parts)
        elif WILDCARD.search(part):
            for entry in self._entries(str(folder)):
                asked_for = rest and part.startswith(".")
                if fnmatch.fnmatch(entry.name, part) and (asked_for or not is_clutter(entry.name)):
                    if not rest:
                        yield folder / entry.name, entry
                    elif self._is_folder(entry):
                        yield from self._matches(folder / entry.name, rest)
        elif mode := self._mode(str(folder / part)):
            if not rest:
                yield folder / part, None
            elif stat.S_ISDIR(mode):
                yield from self._matches(folder / part, rest)

    def _add(self, entry: Path | os.DirEntry[str], identity: str, file: SourceFile) -> None:
        if os.fspath(entry) in self.unreachable:
            return
        if entry.name.lower().endswith(self.endings) and entry.is_file():
            self.found.setdefault(identity, file)
        else:
            self.others[identity] = file

    def _first_visit(self, folder: str, parts: tuple[str, ...] = ()) -> str | None:
        """The folder's real path, unless it has been searched for the same already."""
        real = os.path.realpath(folder)
        if (real, parts) in self._visited:
            return None
        self._visited.add((real, parts))
        return real

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            os.stat(f"{folder}/.")  # a folder may show its names and still bar the way to them
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError as error:
            self.unreachable[folder] = why_unreadable(error)
            return []
        if os.path.isdir(f"{folder}/.kiln"):
            ours = [n for n, sign in _OUTPUTS.items() if os.path.exists(f"{folder}/.kiln/{sign}")]
            return [entry for entry in entries if entry.name not in ours]
        return entries

    def _is_folder(self, entry: os.DirEntry[str]) -> bool:
        if not entry.is_symlink():
            return entry.is_dir()
        # A picture that git-annex has not fetched is no gap in the captions beside it.
        if is_file_name(entry.name) and not entry.name.lower().endswith(self.endings):
            return os.path.isdir(entry)
        return stat.S_ISDIR(self._mode(entry.path))

    def _mode(self, location: str) -> int:
        """0 where there is nothing, and where what is there is unreachable."""
        try:
            return os.stat(location).st_mode
        except OSError as error:
            if os.path.islink(location):
                self.unreachable[location] = (
                    f"this link to {printable(os.readlink(location))} cannot be followed "
                    f"({error.strerror}). Mount or fetch its target, or remove the link."
                )
            elif not isinstance(error, FileNotFoundError | NotADirectoryError):
                self.unreachable[location] = why_unreadable(error)
            return 0


def _identity(path: Path) -> str:
    """Links to one file stay apart: in a deduplicated dataset each is a sample of its own."""
    return os.path.join(os.path.realpath(path.parent), path.name)


def why_unreadable(error: OSError) -> str:
    reason = error.strerror or str(error)
    return f"{reason}. Check its permissions, and that its volume is mounted."


def _why_nothing(path: Path, endings: tuple[str, ...]) -> str:
    kinds = ", ".join(sorted(ending for ending in endings if ending.count(".") == 1))
    if in_bucket(path):
        return f"nothing there is of these kinds: {kinds}. Check the key or the pattern."
    if os.path.isdir(path):
        return f"this folder holds no file of these kinds: {kinds}. Add some, or check the path."
    if os.path.exists(path):
        return "this is a pipe or a device. Save its content to a file, and name that."
    if WILDCARD.search(str(path)):
        return f"this pattern matches no file of these kinds: {kinds}. Check the pattern."
    return "no such file or folder. Check the path."
