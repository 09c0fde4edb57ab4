"""Every row in every shard, live or dead. The shards are the truth; this only saves reading."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.core.fingerprint import digest_json, stamp
from tensorkiln.store.folder import Folder
from tensorkiln.store.rows import MEASURE_COLUMNS, PLACE_COLUMNS, TEXT, map_table, write_table
from tensorkiln.store.shards import SHARD_NAME, Shard, read_shard

_COLUMNS = pa.schema(
    [("id", TEXT), ("key", TEXT), ("unit", pa.int64()), *MEASURE_COLUMNS, *PLACE_COLUMNS]
)


@dataclass(frozen=True)
class Inventory:
    rows: pa.Table
    """Newest unit first."""
    shards: dict[str, dict[str, Any]]
    """File name -> its `unit`, `bytes`, the digest of its `identity`, and its `check`."""
    damaged: set[str]
    """Shards that no version may use. Their rows may still be copied, each by its checksum."""

    def of(self, identity: dict[str, Any], *, damaged: bool = False) -> pa.Table:
        """The rows of this identity in sound shards, or else those in damaged ones."""
        digest = digest_json(identity)
        names = [
            name
            for name, shard in self.shards.items()
            if shard["identity"] == digest and (name in self.damaged) == damaged
        ]
        return self.rows if len(names) == len(self.shards) else in_files(self.rows, names)


def in_files(rows: pa.Table, names: list[str]) -> pa.Table:
    return rows.filter(pc.is_in(rows["file"], pa.array(names, TEXT)))


def take_inventory(folder: Folder, *, save: bool) -> Inventory:
    rows, about = map_table(folder.inventory) or (_COLUMNS.empty_table(), {"shards": {}})
    sizes = folder.shard_sizes()
    shards = {name: shard for name, shard in about["shards"].items() if name in sizes}
    if len(shards) < len(about["shards"]):
        rows = in_files(rows, list(shards))
    found = []
    for name in sorted(sizes.keys() - shards.keys(), reverse=True):
        if shard := read_shard(folder.root / name):
            found.append(_table(shard))
            shards[name] = {
                "unit": shard.unit,
                "bytes": shard.file_bytes,
                "identity": digest_json(shard.about["identity"]),
                "check": shard.about["check"],
            }
    if found:
        rows = pa.concat_tables([*found, rows])
        rows = rows.sort_by([("unit", "descending")])
    if save and shards != about["shards"]:
        write_table(folder.inventory, rows, {"shards": shards}, folder.staging)
    cut = {name for name, shard in shards.items() if shard["bytes"] != sizes[name]}
    return Inventory(rows, shards, cut | marked_damaged(folder))


def highest_unit(folder: Folder) -> int:
    names = (SHARD_NAME.fullmatch(name) for name in folder.shard_sizes())
    return max((int(name[1]) for name in names if name), default=-1)


def mark_damaged(folder: Folder, name: str) -> None:
    """Have the next plan build this shard again. The mark ends when the file is replaced."""
    (folder.kiln / "damage").mkdir(exist_ok=True)
    folder.write_record(f"damage/{name}", {"stamp": stamp(folder.root / name)})


def marked_damaged(folder: Folder) -> set[str]:
    names = (path.stem for path in (folder.kiln / "damage").glob("*.json"))
    return {
        name
        for name in names
        if (now := stamp(folder.root / name))
        and folder.record(f"damage/{name}").get("stamp") == now
    }


def _table(shard: Shard) -> pa.Table:
    records = [vars(row) | vars(place) | {"unit": shard.unit} for row, place in shard.rows]
    return pa.Table.from_pylist(records, schema=_COLUMNS)
