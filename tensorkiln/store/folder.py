"""Where things are in a cache folder, and its small records."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorkiln.core.atomic import write_json
from tensorkiln.core.formats import require_known_format

FORMAT = 1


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

    def catalogue(self, version: str) -> Path:
        return self.kiln / f"catalogue-{version}.arrow"

    def record(self, name: str) -> dict[str, Any]:
        """A record in `.kiln`; empty where it is absent or unreadable."""
        path = self.kiln / f"{name}.json"
        try:
            record = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}
        if not isinstance(record, dict) or "format" not in record:
            return {}
        require_known_format(path, record.pop("format"), FORMAT)
        return record

    def write_record(self, name: str, record: dict[str, Any]) -> None:
        self.staging.mkdir(parents=True, exist_ok=True)
        write_json(self.kiln / f"{name}.json", {"format": FORMAT, **record}, self.staging)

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
        with os.scandir(self.root) as entries:
            return {
                entry.name: entry.stat().st_size
                for entry in entries
                if entry.name.endswith(".safetensors") and entry.is_file()
            }
