"""Small private JSON files, each sealed with its format's version and a checksum."""

import json
from pathlib import Path
from typing import Any

import xxhash

from tensorkiln.core.atomic import write_json
from tensorkiln.core.formats import require_known_format

FORMAT = 1
Json = dict[str, Any]


def read_record(path: Path) -> Json:
    """Empty where the file is absent or damaged."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    if not isinstance(record, dict) or "format" not in record:
        return {}
    require_known_format(path, record.pop("format"), FORMAT)
    return record if record.pop("checksum", None) == _checksum(record) else {}


def write_record(path: Path, content: Json, staging: Path | None = None) -> None:
    """`content` has no key called `format` or `checksum`."""
    for folder in (path.parent, staging or path.parent):
        folder.mkdir(parents=True, exist_ok=True)
    write_json(path, {"format": FORMAT, "checksum": _checksum(content), **content}, staging)


def _checksum(content: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())
