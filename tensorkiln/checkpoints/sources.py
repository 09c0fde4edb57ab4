"""Listing and reading the files of a source, and noticing when any of them changes."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.paths import require_target
from tensorkiln.core.files.signatures import HEAD_BYTES, describe
from tensorkiln.core.fingerprint import Stamps, require_unchanged, stamp_before_reading


class SourceFiles:
    """The stamps of the files that a conversion depends on, each from before its first read."""

    def __init__(self) -> None:
        self.stamps: Stamps = {}

    def watch(self, path: Path) -> Path:
        self.stamps.setdefault(os.path.abspath(path), stamp_before_reading(path))
        return path

    def first(self, paths: Iterable[Path]) -> Path | None:
        """The first that is there. One that appears before it later is a change too."""
        for path in paths:
            if is_present(path):
                return self.watch(path)
            if not path.exists():
                self.stamps.setdefault(os.path.abspath(path), None)
        return None

    def has_read(self, path: Path) -> bool:
        return self.stamps.get(os.path.abspath(path)) is not None

    def require_unchanged(self) -> None:
        for name, stamp in self.stamps.items():
            require_unchanged(Path(name), stamp)

    def read(self, path: Path) -> bytes:
        return self.watch(path).read_bytes()

    def read_present(self, folder: Path, names: Iterable[str]) -> dict[str, bytes]:
        """Optional files, by name. One that is added later is a change."""
        return {name: self.read(path) for name in names if (path := self.first([folder / name]))}

    def read_mapping(self, path: Path) -> dict[str, Any]:
        """A JSON or YAML file of keys and values."""
        parse = json.loads if path.suffix == ".json" else yaml.safe_load
        try:
            value = parse(self.read(path))
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            fault = f"{path} cannot be read. Fix or restore it: {error}"
            raise InputError(misnamed(path) or fault) from error
        if not isinstance(value, dict):
            fault = f"{path} should hold keys and values. Fix or restore it."
            raise InputError(misnamed(path) or fault)
        return value


def names_in(folder: Path) -> list[str]:
    """Empty for a folder that is gone, as when it is pruned. Any other failure is an error."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_present(path: Path) -> bool:
    """For a file that is optional: a link to nothing is not the same as no file."""
    require_target(path)
    return path.is_file()


def misnamed(path: Path, expected: str = "") -> str | None:
    """For a file that could not be used: what it really is, if that is known and not expected."""
    with path.open("rb") as file:
        content = describe(file.read(HEAD_BYTES))
    if content is None or content.name == expected:
        return None
    return f"{path} is not usable: it is {content.name}. {content.remedy or 'Restore it.'}"
