"""What a cache holds, from its records alone: no tensor is read and nothing is changed."""

from dataclasses import asdict
from typing import Any

import pyarrow.compute as pc

from tensorkiln.store.catalogue import read_catalogue
from tensorkiln.store.folder import Folder
from tensorkiln.store.inventory import take_inventory, tokens_by_file, unsound_files
from tensorkiln.store.plan import pending_units, read_plan
from tensorkiln.store.recovery import required_catalogue
from tensorkiln.store.tags import read_tags


def summarise(folder: Folder) -> dict[str, Any]:
    current = required_catalogue(folder, restore=False)
    head, plan, tags = folder.record("head"), read_plan(folder, verify=True), read_tags(folder)
    inventory, sizes = take_inventory(folder, save=False), folder.shard_sizes()
    stored, live = tokens_by_file(inventory.rows), tokens_by_file(current.rows)
    on_disk = {name: sizes.get(name, 0) for name in inventory.shards}
    # A header is live in the same share as the tensors that it describes.
    live_bytes = sum(
        size * live[name][1] // stored[name][1] if stored[name][1] else size
        for name, size in on_disk.items()
        if name in current.files
    )
    versions = [
        {
            "version": version,
            "current": version == current.version,
            "tags": sorted(name for name in tags if tags[name] == version),
            "rows": len(catalogue.rows),
            "replaced_at": head.get("retired", {}).get(version),
        }
        for version in folder.versions()
        if (catalogue := read_catalogue(folder, version))
    ]
    versions.sort(key=lambda one: (not one["current"], -(one["replaced_at"] or 0)))
    unfinished = plan and plan.id != head.get("plan")
    return {
        "pipeline": current.pipeline,
        "version": head.get("version"),
        "model": (plan if plan and plan.identity == current.identity else current).job.get("model"),
        "identity": current.identity,
        "layout": asdict(current.layout),
        "rows": len(current.rows),
        "tokens": pc.sum(current.rows["length"]).as_py(),
        "shards": len(current.files),
        "dead_shards": len(on_disk.keys() - current.files.keys()),
        "live_bytes": live_bytes,
        "dead_bytes": sum(on_disk.values()) - live_bytes,
        "damaged_shards": sorted(unsound_files(folder, current.files)),
        "pending_units": len(pending_units(folder, plan)) if plan and unfinished else None,
        "versions": versions,
        "tags": tags,
    }
