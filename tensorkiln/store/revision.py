"""A published version's rows, stored anew. Repair and repacking are both this."""

import uuid
from dataclasses import replace

import pyarrow as pa

from tensorkiln.core.fingerprint import digest_json
from tensorkiln.store.assignment import locate
from tensorkiln.store.catalogue import COLUMNS, Catalogue
from tensorkiln.store.folder import Folder
from tensorkiln.store.index import export_index, wants_index
from tensorkiln.store.inventory import Inventory, in_files, take_inventory, unused_unit
from tensorkiln.store.plan import Plan, read_plan
from tensorkiln.store.planner import install_plan
from tensorkiln.store.publish import catalogue_of, commit_version, publish, skipped_rows
from tensorkiln.store.rows import PLACE_COLUMNS


def revision_plan(folder: Folder, catalogue: Catalogue) -> Plan:
    """A plan to put each row in the unit that the catalogue names.

    It is built without being installed, so that an unfinished run keeps its own plan.
    """
    stored = read_plan(folder, verify=True)
    inventory = _with_unlisted_shards(folder, take_inventory(folder, save=True), catalogue)
    rows = catalogue.rows.select(COLUMNS.names).drop_columns(PLACE_COLUMNS.names)
    rows, units, files = locate(rows, inventory, catalogue.identity, catalogue.layout)
    return Plan(
        rows=rows,
        id=uuid.uuid4().hex,
        inputs="",
        base=catalogue.version,
        pipeline=catalogue.pipeline,
        identity=catalogue.identity,
        # The plan knows where the model is now.
        job=stored.job if stored and stored.identity == catalogue.identity else catalogue.job,
        layout=catalogue.layout,
        units=units,
        next_unit=max(unused_unit(folder, inventory, stored), max(units) + 1),
        shard_size=stored.shard_size if stored else None,
        files=files,
        damaged=sorted(inventory.damaged),
        changes={"added": 0, "changed": 0, "removed": 0},
        counts={},
        skipped=[],
        max_skipped=None,
        index=wants_index(folder),
    )


def publish_revision(folder: Folder, built: Plan) -> Catalogue:
    """Make a built revision the current version. A cache that was fresh stays fresh."""
    catalogue, stored = catalogue_of(folder, built, save=True), read_plan(folder, verify=True)
    if stored is None or stored.id != folder.record("head").get("plan"):
        commit_version(folder, catalogue, None)
        export_index(folder, catalogue, wanted=built.index)
        return catalogue
    plan = replace(
        revision_plan(folder, catalogue),
        inputs=stored.inputs,
        base=built.base,
        counts=stored.counts,
        skipped=skipped_rows(folder, stored),
        max_skipped=stored.max_skipped,
    )
    install_plan(folder, plan)
    return publish(folder, plan)


def _with_unlisted_shards(folder: Folder, inventory: Inventory, catalogue: Catalogue) -> Inventory:
    """A shard whose header is damaged still has good rows, and the catalogue knows where."""
    sizes = folder.shard_sizes()
    names = (catalogue.files.keys() & sizes.keys()) - inventory.shards.keys()
    if not names:
        return inventory
    rows = in_files(catalogue.rows.select(inventory.rows.column_names), list(names))
    entry = {"unit": -1, "identity": digest_json(catalogue.identity)}
    return Inventory(
        pa.concat_tables([inventory.rows, rows]),
        inventory.shards | dict.fromkeys(names, entry),
        inventory.damaged | {name: sizes[name] for name in names},
    )
