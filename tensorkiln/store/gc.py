"""gc: delete what no version needs, and repack shards that are mostly dead or tiny."""

import os
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.core.atomic import remove, remove_temporaries, sync
from tensorkiln.core.errors import KilnError
from tensorkiln.core.locks import try_lock
from tensorkiln.core.progress import log
from tensorkiln.core.wording import some
from tensorkiln.store import units
from tensorkiln.store.catalogue import Catalogue, read_catalogue
from tensorkiln.store.claims import build_units
from tensorkiln.store.folder import Folder
from tensorkiln.store.index import index_is_current
from tensorkiln.store.inventory import (
    Inventory,
    clear_mark,
    marked_damaged,
    take_inventory,
    tokens_by_file,
    unsound_files,
    unused_unit,
)
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.plan import Plan, pending_units, read_plan
from tensorkiln.store.publish import publish, skipped_rows
from tensorkiln.store.recovery import required_catalogue
from tensorkiln.store.revision import publish_revision, revision_plan
from tensorkiln.store.rows import TEXT, numbers
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.shards import SHARD_NAME
from tensorkiln.store.tags import editing_tags, read_tags
from tensorkiln.store.update import writing

_MOSTLY_DEAD = 0.5
_TINY = 0.25


@dataclass
class Collection:
    version: str
    kept_versions: dict[str, str] = field(default_factory=dict)
    """Version -> why it stays."""
    deleted_versions: list[str] = field(default_factory=list)
    deleted_shards: list[str] = field(default_factory=list)
    freed_bytes: int = 0
    repacked_shards: list[str] = field(default_factory=list)
    new_shards: int = 0
    unneeded_adopted: list[str] = field(default_factory=list)
    """We did not write these files, so deleting them is left to their owner."""


def collect(folder: Folder, *, grace_hours: float, dry_run: bool = False) -> Collection:
    with ExitStack() as lock:
        if not dry_run:
            lock.enter_context(writing(folder))
        current = required_catalogue(folder, restore=not dry_run)
        # A dead shard may hold the last copy of a lost row.
        if not current.files or unsound_files(folder, current.files):
            raise KilnError(
                f"{folder.root} lacks some of its rows, so nothing was deleted. "
                "Run `tensorkiln cache repair` first."
            )
        done = Collection(current.version)
        # Deleting comes first, and writes nothing, so that it works on a full disk.
        _sweep(folder, current, grace_hours, done, dry_run=dry_run)
        if packed := _repacked(folder, current, done, dry_run=dry_run):
            done.version = packed.version
            _sweep(folder, packed, grace_hours, done, dry_run=False)
    return done


def _sweep(
    folder: Folder, current: Catalogue, grace_hours: float, done: Collection, *, dry_run: bool
) -> None:
    with ExitStack() as lock:
        tags = read_tags(folder) if dry_run else lock.enter_context(editing_tags(folder))
        needed = {name for one in _tagged(folder, tags) for name in one.files} | {*current.files}
        done.kept_versions = {}
        for version in folder.versions():
            reason = _why_kept(folder, version, current, tags, grace_hours)
            with ExitStack() as unread:
                if reason is None and not _lock_out_readers(folder, version, unread):
                    reason = "being read"
                if reason is None:
                    done.deleted_versions.append(version)
                    done.freed_bytes += folder.catalogue(version).stat().st_size
                    if not dry_run:
                        remove(folder.catalogue(version))
                    continue
            done.kept_versions[version] = reason
            if catalogue := read_catalogue(folder, version):
                needed |= catalogue.files.keys()
        if not dry_run:
            remove_temporaries(folder.kiln)
            sync(folder.kiln)  # no catalogue may outlive its shards, even through a power cut

    inventory, sizes = take_inventory(folder, save=False), folder.shard_sizes()
    if plan := _unfinished_plan(folder):
        needed |= set(plan.rows["file"].unique().to_pylist())
        needed |= {name for name, shard in inventory.shards.items() if shard["unit"] in plan.units}
    if not index_is_current(folder, current.version, wanted=True):
        needed |= set((folder.read_index() or {}).values())
    marked = marked_damaged(folder)
    unneeded = sorted(((inventory.shards.keys() | marked) & sizes.keys()) - needed)
    done.unneeded_adopted = [name for name in unneeded if not SHARD_NAME.fullmatch(name)]
    for name in filter(SHARD_NAME.fullmatch, unneeded):
        done.deleted_shards.append(name)
        done.freed_bytes += sizes.pop(name)
        if not dry_run:
            remove(folder.root / name)
    if not dry_run:
        for name in marked - sizes.keys():
            clear_mark(folder, name)
        for record in folder.adopted.glob("*.json"):
            if record.stem not in sizes and record.stem not in needed:
                remove(record)


def _tagged(folder: Folder, tags: dict[str, str]) -> list[Catalogue]:
    found = {name: read_catalogue(folder, version, verify=True) for name, version in tags.items()}
    if lost := [name for name, catalogue in found.items() if catalogue is None]:
        raise KilnError(
            f"The catalogue of the tag {some(lost)} is lost or damaged, so nothing was deleted. "
            f"Restore it in {folder.kiln}, or use `tensorkiln cache tag --delete`."
        )
    return list(filter(None, found.values()))


def _why_kept(
    folder: Folder, version: str, current: Catalogue, tags: dict[str, str], grace_hours: float
) -> str | None:
    if version == current.version:
        return "current"
    if version in tags.values():
        return "tagged"
    # One that the head does not list was replaced no later than the last commit.
    files = (folder.head, folder.catalogue(version))
    latest = max(path.stat().st_mtime for path in files if path.exists())
    retired = folder.record("head").get("retired", {}).get(version, latest)
    in_grace = grace_hours and time.time() < retired + 3600 * grace_hours
    return f"replaced within the last {grace_hours:g} hours" if in_grace else None


def _lock_out_readers(folder: Folder, version: str, stack: ExitStack) -> bool:
    path = folder.catalogue(version)
    mode = "r+b" if os.access(path, os.W_OK) else "rb"  # NFS locks alone only what is writable
    return try_lock(stack.enter_context(path.open(mode)).fileno())


def _unfinished_plan(folder: Folder) -> Plan | None:
    plan = read_plan(folder, verify=True)
    return plan if plan and plan.id != folder.record("head").get("plan") else None


def _repacked(
    folder: Folder, current: Catalogue, done: Collection, *, dry_run: bool
) -> Catalogue | None:
    if plan := _unfinished_plan(folder):
        same_rows = plan.base == current.version and not any(plan.changes.values())
        blocked = len(skipped_rows(folder, plan)) > (plan.max_skipped or 0)
        if dry_run or not same_rows or blocked or pending_units(folder, plan):
            log.warning("%s has an unfinished run, so nothing is repacked.", folder.root)
            return None
        return publish(folder, plan)  # a repack that was stopped just before its commit
    plan, inventory = read_plan(folder, verify=True), take_inventory(folder, save=False)
    shard_size = plan.shard_size if plan else None
    dead, tiny = _wasteful(folder, current, inventory, shard_size or units.DEFAULT_SHARD_ROWS)
    names = sorted(dead | tiny)
    moved = np.flatnonzero(np.array(pc.is_in(current.rows["file"], pa.array(names, TEXT))))
    unit = numbers(current.rows["unit"])
    moved = moved[np.argsort(unit[moved], kind="stable")]
    first = unused_unit(folder, inventory, plan)
    rows = current.rows.select(["id", "source", "length"]).take(moved)
    unit[moved] = units.cut(rows, current.layout, shard_size, first)
    count = len(np.unique(unit[moved]))
    if not dead and count >= len(names):
        return None
    done.repacked_shards, done.new_shards = names, count
    if dry_run:
        return None
    rows = current.rows.drop_columns("unit").append_column("unit", pa.array(unit))
    revision = revision_plan(folder, replace(current, rows=rows))

    def no_model(*_: object) -> NoReturn:
        raise KilnError(f"{folder.root} is damaged. Run `tensorkiln cache repair`, then gc again.")

    copying = Pipeline(current.pipeline, "rows", no_model, no_model, no_model)
    build_units(copying, CacheSettings(model="", out=folder.root), revision)
    return publish_revision(folder, revision)


def _wasteful(
    folder: Folder, current: Catalogue, inventory: Inventory, shard_rows: int
) -> tuple[set[str], set[str]]:
    """Mostly dead shards, and tiny ones. Copying a tagged or adopted one would free nothing."""
    tagged = {name for one in _tagged(folder, read_tags(folder)) for name in one.files}
    stored, dead, tiny = tokens_by_file(inventory.rows), set(), set()
    for name, (rows, tokens) in tokens_by_file(current.rows).items():
        if name in tagged or name not in stored or not SHARD_NAME.fullmatch(name):
            continue
        if tokens < _MOSTLY_DEAD * stored[name][1]:
            dead.add(name)
        elif rows < _TINY * shard_rows and current.files[name] < _TINY * units.MAX_SHARD_BYTES:
            tiny.add(name)
    return dead, tiny
