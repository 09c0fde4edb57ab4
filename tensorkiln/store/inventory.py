"""Every row in every shard, live or dead. The shards are the truth; this only saves reading."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.records import Json
from tensorkiln.store.arrow_files import map_table, write_table
from tensorkiln.store.folder import Folder
from tensorkiln.store.plan import Plan
from tensorkiln.store.rows import (
    MEASURE_COLUMNS,
    PLACE_COLUMNS,
    TEXT,
    Layout,
    numbers,
    table_of,
    values,
)
from tensorkiln.store.shards import SHARD_NAME, read_shard

_COLUMNS = pa.schema(
    [("id", TEXT), ("key", TEXT), ("unit", pa.int64()), *MEASURE_COLUMNS, *PLACE_COLUMNS]
)


@dataclass(frozen=True)
class Inventory:
    rows: pa.Table
    """Newest unit first."""
    shards: dict[str, dict[str, Any]]
    """File name -> its `unit`, `bytes`, the digest of its `identity`, and its `check`."""
    damaged: dict[str, int]
    """Shards that no version may use, with the size that they have now."""

    def of(self, identity: dict[str, Any], *, damaged: bool = False) -> pa.Table:
        """The rows of this identity in sound shards, or else those in damaged ones."""
        digest = digest_json(identity)
        names = [
            name
            for name, shard in self.shards.items()
            if shard["identity"] == digest and (name in self.damaged) == damaged
        ]
        return self.rows if len(names) == len(self.shards) else in_files(self.rows, names)

    def salvageable(self, identity: Json, layout: Layout) -> pa.Table:
        """The rows in damaged shards whose bytes are still there. A checksum decides on each."""
        rows = self.of(identity, damaged=True)
        ends = numbers(rows["offset"]) + numbers(rows["length"]) * layout.token_bytes
        sizes = np.fromiter((self.damaged[name] for name in values(rows["file"])), np.int64)
        return rows.filter(pa.array(ends <= sizes))


def in_files(rows: pa.Table, names: list[str]) -> pa.Table:
    return rows.filter(pc.is_in(rows["file"], pa.array(names, TEXT)))


def tokens_by_file(rows: pa.Table) -> dict[str, tuple[int, int]]:
    """Shard -> how many of these rows it holds, and their tokens."""
    lengths = rows.select(["file", "length"]).unify_dictionaries()
    sums = lengths.group_by("file").aggregate([("length", "count"), ("length", "sum")])
    return {one["file"]: (one["length_count"], one["length_sum"]) for one in sums.to_pylist()}


def take_inventory(folder: Folder, *, save: bool) -> Inventory:
    saved = map_table(folder.inventory, verify=True)
    rows, about = saved or (table_of([], _COLUMNS), {"shards": {}})
    sizes = folder.shard_sizes()
    shards = {name: shard for name, shard in about["shards"].items() if name in sizes}
    if len(shards) < len(about["shards"]):
        rows = in_files(rows, list(shards))
    found = []
    for name in sorted(sizes.keys() - shards.keys(), reverse=True):
        if shard := read_shard(folder.root / name):
            found.append(table_of(shard.records(), _COLUMNS))
            shards[name] = {
                "unit": shard.unit,
                "bytes": shard.file_bytes,
                "identity": digest_json(shard.about["identity"]),
                "check": shard.about["check"],
            }
        elif save and SHARD_NAME.fullmatch(name):
            mark_damaged(folder, name)
    if found:
        rows = pa.concat_tables([*found, rows])
        rows = rows.sort_by([("unit", "descending")])
    if save and shards != about["shards"]:
        write_table(folder.inventory, rows, {"shards": shards}, folder.staging)
    cut = {name for name, shard in shards.items() if shard["bytes"] != sizes[name]}
    return Inventory(
        rows, shards, {name: sizes.get(name, 0) for name in cut | marked_damaged(folder)}
    )


def unused_unit(folder: Folder, inventory: Inventory, plan: Plan | None) -> int:
    """The first of the numbers that no unit has ever had."""
    names = (SHARD_NAME.fullmatch(name) for name in folder.shard_sizes())
    return max(
        folder.record("head").get("next_unit", 0),
        plan.next_unit if plan else 0,
        *(int(name[1]) + 1 for name in names if name),
        *(shard["unit"] + 1 for shard in inventory.shards.values()),
    )


def mark_damaged(folder: Folder, name: str) -> None:
    """Have the next plan build this shard again. It needs no lock."""
    folder.damage.mkdir(parents=True, exist_ok=True)
    (folder.damage / name).touch()


def clear_mark(folder: Folder, name: str) -> None:
    if (folder.damage / name).exists():
        (folder.damage / name).unlink(missing_ok=True)


def marked_damaged(folder: Folder) -> set[str]:
    return {path.name for path in folder.damage.glob("*.safetensors")}


def unsound_files(folder: Folder, files: dict[str, int]) -> set[str]:
    """Those of these shards that are gone, have another size, or are marked."""
    sizes, marked = folder.shard_sizes(), marked_damaged(folder)
    return {name for name, size in files.items() if sizes.get(name) != size or name in marked}
