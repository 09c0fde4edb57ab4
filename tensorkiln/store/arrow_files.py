"""Plans, catalogues and the inventory: Arrow files that carry their own checksum."""

import json
import mmap
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import xxhash

from tensorkiln.core.atomic import replacing
from tensorkiln.core.errors import InputError
from tensorkiln.core.formats import require_known_format
from tensorkiln.store.folder import FORMAT

_METADATA_KEY = b"tensorkiln"
# The metadata opens with this, and its last copy in the file is the one that Arrow reads.
_BEFORE_CHECKSUM = b'{"file_checksum": "'
_CHECKSUM_BYTES = 16
_READ_BYTES = 1 << 20


def write_table(path: Path, table: pa.Table, about: dict[str, Any], staging: Path) -> None:
    entry = {"file_checksum": "0" * _CHECKSUM_BYTES, "format": FORMAT, **about}
    schema = table.schema.with_metadata({_METADATA_KEY: json.dumps(entry)})
    staging.mkdir(parents=True, exist_ok=True)
    # Through a Python file, so that a full disk raises with its errno and name.
    with replacing(path, staging) as temporary, temporary.open("w+b") as file:
        with pa.ipc.new_file(file, schema) as writer:
            writer.write_table(table.unify_dictionaries())
        file.flush()
        place, checksum = _checksum(file)
        file.seek(place)
        file.write(checksum.encode())


def map_table(path: Path, *, verify: bool = False) -> tuple[pa.Table, dict[str, Any]] | None:
    """The rows, mapped, and what was written about them. None if the file is lost or cut.

    `verify` reads it all, and also gives None for a flipped bit. Whoever writes uses it.
    """
    try:
        with pa.memory_map(str(path)) as mapped:
            reader = pa.ipc.open_file(mapped)
            about = json.loads(reader.schema.metadata[_METADATA_KEY])
            require_known_format(path, about.pop("format"), FORMAT)
            stated = about.pop("file_checksum")
            if verify:
                with path.open("rb") as file:
                    if _checksum(file)[1] != stated:
                        return None
            return reader.read_all().replace_schema_metadata(None), about
    except (PermissionError, InputError):
        raise
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        return None


def _checksum(file: BinaryIO) -> tuple[int, str]:
    """Where the checksum stands, and the digest of all other bytes."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        place = mapped.rfind(_BEFORE_CHECKSUM) + len(_BEFORE_CHECKSUM)
    digest = xxhash.xxh3_64()
    file.seek(0)
    for start in range(0, place, _READ_BYTES):
        digest.update(file.read(min(_READ_BYTES, place - start)))
    digest.update(file.read()[_CHECKSUM_BYTES:])
    return place, digest.hexdigest()
