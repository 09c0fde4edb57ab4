"""Where things are in a cache folder, and its small records."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.core.records import Json, read_record, write_record

FORMAT = 1
"""Of shards and Arrow files. Records have their own."""
VERSION_NAME = re.compile(r"[0-9a-f]{16}")


@dataclass(frozen=True)
class Folder:
    root: Path

    @property
    def index(self) -> Path:
        return self.root / "index.json"

    @property
    def kiln(self) -> Path:
        return self.root / ".kiln"

    @property
    def head(self) -> Path:
        return self.kiln / "head.json"

    @property
    def plan(self) -> Path:
        return self.kiln / "plan.arrow"

    @property
    def inventory(self) -> Path:
        return self.kiln / "inventory.arrow"

    @property
    def staging(self) -> Path:
        return self.kiln / "staging"

    @property
    def work(self) -> Path:
        """The claims and receipts of the current plan's units."""
        return self.kiln / "work"

    @property
    def tags(self) -> Path:
        return self.kiln / "tags.json"

    @property
    def damage(self) -> Path:
        """An empty file for each shard that is known to be damaged."""
        return self.kiln / "damage"

    @property
    def adopted(self) -> Path:
        """For each adopted shard, a record of what our own shards say in their headers."""
        return self.kiln / "adopted"

    def catalogue(self, version: str) -> Path:
        return self.kiln / f"catalogue-{version}.arrow"

    def versions(self) -> list[str]:
        """Those that have a catalogue."""
        paths = self.kiln.glob("catalogue-*.arrow")
        names = (path.stem.removeprefix("catalogue-") for path in paths)
        return sorted(filter(VERSION_NAME.fullmatch, names))

    def record(self, name: str) -> Json:
        return read_record(self.kiln / f"{name}.json")

    def write_record(self, name: str, content: Json) -> None:
        write_record(self.kiln / f"{name}.json", content, self.staging)

    def read_index(self) -> dict[str, str] | None:
        """None where it is absent, or not a map of ids to file names."""
        try:
            index = json.loads(self.index.read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        named = isinstance(index, dict) and all(isinstance(name, str) for name in index.values())
        return index if named else None

    def shard_sizes(self) -> dict[str, int]:
        """The size of every safetensors file, ours or not."""
        if not self.root.is_dir():
            return {}
        sizes = {}
        with os.scandir(self.root) as entries:
            for entry in entries:
                if entry.name.endswith(".safetensors") and entry.is_file():
                    with suppress(FileNotFoundError):  # gc ran beside a caller with no lock
                        sizes[entry.name] = entry.stat().st_size
        return sizes
