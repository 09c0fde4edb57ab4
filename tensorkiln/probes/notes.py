"""The writer's private JSON files. Losing one costs some work, never correctness."""

import json
from pathlib import Path
from typing import Any

from tensorkiln.core.atomic import write_json
from tensorkiln.core.formats import require_known_format
from tensorkiln.probes.manifest import PRIVATE

_FORMAT = 1


def read_note(path: Path) -> dict[str, Any]:
    """What was stored, or nothing where the file is lost or damaged."""
    try:
        stored = json.loads(path.read_bytes())
        require_known_format(path, stored["format"], _FORMAT)
        return dict(stored["note"])
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        return {}


def write_note(root: Path, path: Path, note: dict[str, Any]) -> None:
    if read_note(path) != note:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"format": _FORMAT, "note": note}, staging=root / PRIVATE)
