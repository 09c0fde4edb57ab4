"""Reading the small files of a source, and noticing when any file of it changes."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from tensorkiln.core.errors import InputError
from tensorkiln.core.fingerprint import require_unchanged, stamp_before_reading


class Sources:
    """The stamps of the files that a conversion depends on, each from before its first read."""

    def __init__(self) -> None:
        self.stamps: dict[str, str] = {}

    def watch(self, path: Path) -> Path:
        self.stamps.setdefault(os.path.abspath(path), stamp_before_reading(path))
        return path

    def require_unchanged(self) -> None:
        for name, stamp in self.stamps.items():
            require_unchanged(Path(name), stamp)

    def read(self, path: Path) -> bytes:
        return self.watch(path).read_bytes()

    def read_mapping(self, path: Path) -> dict[str, Any]:
        """A JSON or YAML file of keys and values."""
        parse = json.loads if path.suffix == ".json" else yaml.safe_load
        try:
            value = parse(self.read(path))
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            raise InputError(f"{path} cannot be read. Mend or restore it: {error}") from error
        if not isinstance(value, dict):
            raise InputError(f"{path} should hold keys and values. Mend or restore it.")
        return value
