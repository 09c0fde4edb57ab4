"""Small private JSON files, each sealed with its format's version and a checksum."""

import json
from pathlib import Path
from typing import Any

import xxhash

from tensorkiln.core.files.atomic import replacing
from tensorkiln.core.formats import require_known_format

FORMAT = 1
Json = dict[str, Any]


def read_record(path: Path) -> Json:
    """Empty where the file is absent or damaged."""
    try:
        return unsealed(path.read_bytes(), path, FORMAT)
    except (FileNotFoundError, NotADirectoryError):
        return {}


def write_record(path: Path, content: Json, staging: Path | None = None) -> None:
    for folder in (path.parent, staging or path.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with replacing(path, staging) as temporary:
        temporary.write_bytes(sealed(content, FORMAT))


def sealed(content: Json, format: int) -> bytes:
    """`content` has no key called `format` or `checksum`."""
    record = {"format": format, "checksum": _checksum(content, format), **content}
    return json.dumps(record).encode() + b"\n"


def unsealed(data: bytes, path: Path, newest: int) -> Json:
    """Empty where it is damaged."""
    try:
        record = json.loads(data)
    except ValueError:
        return {}
    if not isinstance(record, dict) or "format" not in record:
        return {}
    found, stated = record.pop("format"), record.pop("checksum", None)
    for format in range(newest, 0, -1):
        if stated == _checksum(record, format):
            return record if found == format else {}  # another number is damage
    require_known_format(path, found, newest)
    return {}


def _checksum(content: object, format: int) -> str:
    """Each format has a seal of its own."""
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode(), seed=format - 1)
