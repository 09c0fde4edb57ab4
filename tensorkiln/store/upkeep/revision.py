"""A published version's rows, stored anew. Repair and repacking are both this."""

from collections.abc import Collection
from dataclasses import replace

from tensorkiln.store.format.catalogue import Catalogue
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.index import export_index, wants_index
from tensorkiln.store.write.assignment import Assignment
from tensorkiln.store.write.commit import commit
from tensorkiln.store.write.inventory import Inventory
from tensorkiln.store.write.plan import CachePlan, is_committed, last_run, read_plan, write_plan
from tensorkiln.store.write.publish import store_version


def revision_plan(folder: Folder, catalogue: Catalogue, emptied: Collection[str] = ()) -> CachePlan:
    """A plan to build its damaged shards again, and to move the rows out of the `emptied` ones.

    It is built without being stored, so that an unfinished run keeps its own plan.
    """
    last, spec = last_run(folder), catalogue.spec
    if last and last.spec.identity == spec.identity:
        spec = last.spec  # it knows where the model is now
    assignment = Assignment(folder, spec, catalogue, Inventory(folder, anew=True))
    for row in catalogue.rows():
        if row.file in emptied:
            assignment.move(row)
        elif row.file in assignment.damaged:
            assignment.want(row)
    shard_size, first = (last.shard_size, max(last.units, default=-1) + 1) if last else (None, 0)
    assignment.assign(lambda _: (), "length", shard_size, first_unit=first)
    return assignment.plan(shard_size, index=index_wanted(folder))


def index_wanted(folder: Folder) -> bool:
    plan = read_plan(folder)
    return plan.index if plan and plan.result else wants_index(folder)


def publish_revision(folder: Folder, built: CachePlan) -> Catalogue:
    """Make a built revision the current version. A cache that was fresh stays fresh."""
    catalogue, last = store_version(folder, built), read_plan(folder)
    if last and not is_committed(folder, last):
        last = None
    if catalogue.version != built.published:
        commit(folder, catalogue, built.published)
    export_index(folder, catalogue, wanted=built.index)
    if last:
        write_plan(folder, replace(last, result=catalogue.version, all_units=built.all_units))
    return catalogue
