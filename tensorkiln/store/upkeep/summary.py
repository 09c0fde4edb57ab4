"""What a cache holds, from its records alone: no tensor is read and nothing is changed."""

from typing import Any

from tensorkiln.store.format.folder import Folder, Head
from tensorkiln.store.format.shards import unsound_shards
from tensorkiln.store.format.tags import read_tags
from tensorkiln.store.format.versions import list_versions, open_version
from tensorkiln.store.upkeep.gc import unfinished_run
from tensorkiln.store.write.inventory import Inventory
from tensorkiln.store.write.plan import pending_units, read_plan
from tensorkiln.store.write.recovery import required_version


def summarise(folder: Folder) -> dict[str, Any]:
    """The folder is dry."""
    current, head, tags = required_version(folder), folder.head() or Head(""), read_tags(folder)
    inventory, plan, spec = Inventory(folder, rows=False), read_plan(folder), current.spec
    on_disk = {name: inventory.sizes[name] for name in inventory.shards}
    # A header is live in the same share as the tensors that it describes.
    live_bytes = sum(
        on_disk[name] * current.shards[name].tokens // one.tokens if one.tokens else on_disk[name]
        for name, one in inventory.shards.items()
        if name in current.files
    )
    versions: list[dict[str, Any]] = [
        {
            "version": version,
            "current": version == current.version,
            "tags": sorted(name for name in tags if tags[name] == version),
            "rows": len(catalogue),
            "replaced_at": head.retired.get(version),
        }
        for version in list_versions(folder)
        if (catalogue := open_version(folder, version))
    ]
    versions.sort(key=lambda one: (not one["current"], -(one["replaced_at"] or 0)))
    main, pending = spec.tensors[0], None
    if run := unfinished_run(folder):
        pending = len(pending_units(folder, plan) if plan else set(run.units) - inventory.units())
    return {
        "pipeline": spec.pipeline,
        "version": head.version or None,
        "model": (plan.spec if plan and plan.spec.identity == spec.identity else spec).setup.get(
            "model"
        ),
        "identity": spec.identity,
        "layout": {
            "dtype": "int8" if main.int8 else main.dtype,
            "width": main.shape[-1] if main.shape else 1,
            "pooled": "length" not in main.shape,
        },
        "tensors": [kind._asdict() for kind in spec.tensors],
        "rows": len(current),
        "tokens": current.totals.tokens,
        "shards": len(current.files),
        "dead_shards": len(on_disk.keys() - current.files.keys()),
        "live_bytes": live_bytes,
        "dead_bytes": sum(on_disk.values()) - live_bytes,
        "damaged_shards": sorted(unsound_shards(folder, current.files) - {""}),
        "pending_units": pending,
        "versions": versions,
        "tags": tags,
    }
