"""Which files the user's paths, folders and globs stand for."""

import glob
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tensorkiln.core.errors import InputError
from tensorkiln.core.wording import listing

# Backups and partial downloads (`a.csv~`, `a.csv.part`) already fail the test of the suffix.
_IGNORED_PREFIXES = (".", "~$", "__MACOSX")


class SourceFile(NamedTuple):
    """Holds strings: a million `Path` objects take longer to make than their files to list."""

    location: str
    below: str | None = None

    @property
    def path(self) -> Path:
        return Path(self.location)

    @property
    def relative(self) -> Path | None:
        """The path below the folder that was given; None if named directly or by a glob."""
        return None if self.below is None else Path(self.below)


def find_files(paths: Sequence[Path], suffixes: Collection[str]) -> list[SourceFile]:
    """Each file once, in the order given. A file that is named directly may have any suffix."""
    endings = tuple(suffix.lower() for suffix in suffixes)
    found: dict[str, SourceFile] = {}
    problems = []
    for path in paths:
        matched = False
        for identity, file in _expand(path, endings):
            matched = True
            found.setdefault(identity, file)
        if not matched:
            problems.append(f"{path}: {_why_nothing(path, endings)}")
    if problems:
        raise InputError(problems[0] if len(problems) == 1 else listing("No files at:", problems))
    return list(found.values())


def _expand(path: Path, endings: tuple[str, ...]) -> Iterator[tuple[str, SourceFile]]:
    if path.is_dir():
        yield from _walk(str(path), "", endings, (os.path.realpath(path),))
    elif path.is_file():
        yield _identity(path), SourceFile(str(path))
    elif not path.exists():
        for match in _matches(path):
            if match.name.startswith(_IGNORED_PREFIXES):
                continue
            if match.is_dir():
                if "**" not in path.parts:  # which matches the folder's files by itself
                    yield from _expand(match, endings)
            elif match.name.lower().endswith(endings) and _is_file(match):
                yield _identity(match), SourceFile(str(match))


def _is_file(entry: Path | os.DirEntry[str]) -> bool:
    if entry.is_symlink() and not os.path.exists(entry):
        raise InputError(f"{os.fspath(entry)} is a link to nothing. Fetch its file, or remove it.")
    return entry.is_file()


def _matches(pattern: Path) -> list[Path]:
    # The folders that exist are taken literally: a project may live in `runs [old]/`.
    root = next((folder for folder in pattern.parents if folder.is_dir()), Path())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return sorted(root / name for name in names)


def _identity(path: Path) -> str:
    """Links to one file stay apart: in a deduplicated dataset each is a sample of its own."""
    return os.path.join(os.path.realpath(path.parent), path.name)


def _walk(
    folder: str, below: str, endings: tuple[str, ...], real_folders: tuple[str, ...]
) -> Iterator[tuple[str, SourceFile]]:
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    for entry in entries:
        name = entry.name
        if name.startswith(_IGNORED_PREFIXES):
            continue
        if entry.is_dir():
            real = os.path.realpath(entry.path)
            # A link back up would never end, and a cache's index.json is no input.
            if real not in real_folders and not os.path.isdir(f"{real}/.kiln"):
                yield from _walk(entry.path, f"{below}{name}/", endings, (*real_folders, real))
        elif name.lower().endswith(endings) and _is_file(entry):
            yield f"{real_folders[-1]}/{name}", SourceFile(entry.path, below + name)


def _why_nothing(path: Path, endings: tuple[str, ...]) -> str:
    kinds = ", ".join(sorted(ending for ending in endings if ending.count(".") == 1))
    if path.is_dir():
        return f"this folder holds no file of these kinds: {kinds}. Add some, or check the path."
    if path.exists():
        return "this is a pipe or a device. Save its content to a file, and name that."
    if any(character in str(path) for character in "*?["):
        return f"this pattern matches no file of these kinds: {kinds}. Check the pattern."
    return "no such file or folder. Check the path."
