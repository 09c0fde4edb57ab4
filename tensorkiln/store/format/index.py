"""`index.json`: the current version, for readers without tensorkiln."""

import json
from collections.abc import Iterator
from itertools import islice

import xxhash

from tensorkiln.store.format.catalogue import Catalogue
from tensorkiln.store.format.folder import INDEX, Folder

_EXPORTED = ".kiln/index.json"
_ROWS_AT_ONCE = 8192


def indexed_version(folder: Folder) -> str | None:
    """The version that was last exported, or for which that was left out."""
    return folder.record(_EXPORTED).get("version")


def wants_index(folder: Folder) -> bool:
    exported = folder.record(_EXPORTED)
    return exported["stamp"] is not None if exported else folder.exists(INDEX)


def index_is_current(folder: Folder, version: str | None, *, wanted: bool) -> bool:
    found, exported = folder.storage.stat(INDEX), folder.record(_EXPORTED)
    if bool(found) != wanted or not exported or exported["version"] != version:
        return False
    # A copy or a chmod of the cache changes the stamp alone.
    return exported["stamp"] == (found and found.stamp) or (
        wanted and exported.get("digest") == _digest(folder)
    )


def index_matches(folder: Folder, catalogue: Catalogue) -> bool:
    """Byte for byte, whatever the stamp says."""
    digest = xxhash.xxh3_128()
    for part in _parts(catalogue):
        digest.update(part)
    return folder.exists(INDEX) and digest.hexdigest() == _digest(folder)


def export_index(folder: Folder, catalogue: Catalogue, *, wanted: bool) -> None:
    if wanted:
        folder.storage.write(INDEX, _parts(catalogue))
    else:
        folder.delete([INDEX])  # it would describe an older version
    found = folder.storage.stat(INDEX)
    seal = {"stamp": found and found.stamp, "digest": found and _digest(folder)}
    folder.write_record(_EXPORTED, {"version": catalogue.version, **seal}, format=1)


def _digest(folder: Folder) -> str:
    return xxhash.xxh3_128_hexdigest(folder.storage.open(INDEX).whole())


def _parts(catalogue: Catalogue) -> Iterator[bytes]:
    entries, opening = ((row.id, row.file) for row in catalogue.rows()), "{"
    while chunk := dict(islice(entries, _ROWS_AT_ONCE)):
        yield (opening + json.dumps(chunk)[1:-1]).encode()
        opening = ", "
    yield b"}\n"
