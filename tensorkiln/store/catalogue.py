"""A version's catalogue: its rows by id, where each is stored, and two lookup tables."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tensorkiln.core.fingerprint import digest_json
from tensorkiln.store.arrow_files import map_table, write_table
from tensorkiln.store.folder import Folder
from tensorkiln.store.rows import (
    MEASURE_COLUMNS,
    PLACE_COLUMNS,
    STORED_SOURCE_COLUMNS,
    Layout,
    values,
)

COLUMNS = pa.schema(
    [*STORED_SOURCE_COLUMNS, *MEASURE_COLUMNS, ("unit", pa.int64()), *PLACE_COLUMNS]
)
LOOKUPS = ("id", "source")


@dataclass(frozen=True)
class Catalogue:
    rows: pa.Table
    version: str
    pipeline: str
    identity: dict[str, Any]
    job: dict[str, Any]
    layout: Layout
    files: dict[str, int]
    """Shard name -> its size in bytes."""


def lookup_hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def version_of(rows: pa.Table, identity: dict[str, Any]) -> str:
    """A digest of the content, so that a version's name never comes to mean other tensors."""
    digest = xxhash.xxh3_64(digest_json(identity).encode())
    for name in ("id", "key", "source", "file"):
        for text in values(rows[name]):
            digest.update(f"{len(text)}:{text}".encode())
    for name in ("length", "offset", "checksum"):
        digest.update(rows[name].to_numpy().tobytes())
    return digest.hexdigest()


def write_catalogue(folder: Folder, catalogue: Catalogue) -> None:
    rows = catalogue.rows.select(COLUMNS.names)
    for name in LOOKUPS:
        hashes = np.fromiter(map(lookup_hash, values(rows[name])), np.uint64, len(rows))
        order = np.argsort(hashes, kind="stable")
        rows = rows.append_column(f"{name}_hash", pa.array(hashes[order]))
        rows = rows.append_column(f"{name}_row", pa.array(order))
    about = {name: value for name, value in vars(catalogue).items() if name != "rows"}
    about["layout"] = asdict(catalogue.layout)
    # One chunk, so that a reader can use each column straight from the mapping.
    write_table(folder.catalogue(catalogue.version), rows.combine_chunks(), about, folder.staging)


def read_catalogue(
    folder: Folder, version: str | None, *, verify: bool = False
) -> Catalogue | None:
    mapped = map_table(folder.catalogue(version), verify=verify) if version else None
    if mapped is None:
        return None
    rows, about = mapped
    about.update(layout=Layout(**about["layout"]))
    return Catalogue(rows, **about)
