"""gc: delete what no version needs, and repack shards that are mostly dead or tiny."""

import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import NoReturn

from tensorkiln.core.errors import KilnError
from tensorkiln.core.progress import log
from tensorkiln.core.wording import some
from tensorkiln.store.format import format1
from tensorkiln.store.format.catalogue import Catalogue
from tensorkiln.store.format.folder import ADOPTED, COPIES, DAMAGE, HEAD, SEGMENTS, Folder, copy_of
from tensorkiln.store.format.index import index_is_current
from tensorkiln.store.format.rows import Spec
from tensorkiln.store.format.shards import SHARD_NAME, marked_damaged, unsound_shards
from tensorkiln.store.format.tags import editing_tags, read_tags
from tensorkiln.store.format.versions import (
    Manifest,
    list_versions,
    manifest_file,
    open_version,
    version_files,
)
from tensorkiln.store.update import writing
from tensorkiln.store.upkeep.revision import publish_revision, revision_plan
from tensorkiln.store.write import units
from tensorkiln.store.write.claims import build_with
from tensorkiln.store.write.inventory import Inventory
from tensorkiln.store.write.plan import CachePlan, is_committed, last_run, read_plan, sweep_scratch
from tensorkiln.store.write.recovery import required_version, restore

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


def collect(folder: Folder, *, grace_hours: float) -> Collection:
    with nullcontext() if folder.dry else writing(folder):
        current = required_version(folder)
        # A dead shard may hold the last copy of a lost row.
        if unsound_shards(folder, current.files):
            raise KilnError(
                f"{folder.root} lacks some of its rows, so nothing was deleted. "
                "Run `tensorkiln cache repair` first."
            )
        done = Collection(current.version)
        # Deleting comes first, and writes nothing, so that it works on a full disk.
        _sweep(folder, current, grace_hours, done)
        if packed := _repacked(folder, current, done):
            done.version = packed.version
            _sweep(folder, packed, grace_hours, done)
        sweep_scratch(folder, read_plan(folder))
    return done


def unfinished_run(folder: Folder) -> CachePlan | format1.LastRun | None:
    if plan := read_plan(folder):
        return None if is_committed(folder, plan) else plan
    older = format1.last_run(folder)
    return older if older and not older.finished else None


def sweep_versions(
    folder: Folder,
    current: Catalogue,
    grace_hours: float,
    done: Collection,
    on_deleting: Callable[[Spec], None] = lambda _: None,
) -> list[Catalogue]:
    """Delete the catalogues that nothing needs. Returns the others."""
    kept, plan, done.kept_versions = [current], read_plan(folder), {}
    with editing_tags(folder) as tags:
        _tagged(folder, tags)
        for version in list_versions(folder):
            reason = _why_kept(folder, version, current, tags, grace_hours)
            if plan and plan.result == version:
                reason = reason or "built by an unfinished run"
            with ExitStack() as unread:
                pinned = filter(folder.exists, () if reason else version_files(version))
                if not all(unread.enter_context(folder.storage.try_lease(one)) for one in pinned):
                    reason = "being read"
                if reason is None:  # before its segments and shards, which none may outlive
                    if stored := folder.record_or_copy(manifest_file(version)):
                        on_deleting(Spec.of_json(stored))
                    done.deleted_versions.append(version)
                    _delete(folder, version_files(version), done)
                    continue
            done.kept_versions[version] = reason
            kept += filter(None, [open_version(folder, version)])

    segments = {name for one in kept if isinstance(one, Manifest) for name in one.segments()}
    copies = [name for name in folder.names_in(COPIES) if ".json" not in name]
    used = segments | set(map(copy_of, segments))
    unused = [name for name in (*copies, *folder.names_in(SEGMENTS)) if name not in used]
    _delete(folder, unused, done)
    return kept


def _delete(folder: Folder, names: list[str], done: Collection) -> None:
    done.freed_bytes += sum(found.size for found in map(folder.storage.stat, names) if found)
    folder.delete(names)


def _sweep(folder: Folder, current: Catalogue, grace_hours: float, done: Collection) -> None:
    kept = sweep_versions(folder, current, grace_hours, done)
    needed, inventory = {name for one in kept for name in one.files}, Inventory(folder, rows=False)
    if run := unfinished_run(folder):
        needed |= {*run.files, *(n for n, one in inventory.shards.items() if one.unit in run.units)}
    elif not last_run(folder):  # a lost plan may have been an unfinished one
        first = head.next_unit if (head := folder.head()) else 0
        needed |= {name for name, one in inventory.shards.items() if one.unit >= first}
    if not index_is_current(folder, current.version, wanted=True):
        needed |= set((folder.read_index() or {}).values())
    marked, present = marked_damaged(folder), inventory.sizes.keys()
    unneeded = sorted(((inventory.shards.keys() | marked) & present) - needed)
    done.unneeded_adopted = [name for name in unneeded if not SHARD_NAME.fullmatch(name)]
    ours = list(filter(SHARD_NAME.fullmatch, unneeded))
    done.deleted_shards += ours
    _delete(folder, ours, done)
    folder.delete(DAMAGE + name for name in marked - (present - set(ours)))
    adopted = {name.removesuffix(".json") for name in folder.storage.list(ADOPTED)}
    folder.delete(f"{ADOPTED}{name}.json" for name in adopted - present - needed)


def _tagged(folder: Folder, tags: dict[str, str]) -> list[Catalogue]:
    found = {name: open_version(folder, version) for name, version in tags.items()}
    if lost := [
        name for name, one in found.items() if not one or restore(folder, one, thorough=False).lost
    ]:
        raise KilnError(
            f"The catalogue of the tag {some(lost)} is lost or damaged, so nothing was deleted. "
            f"Restore {folder.root / '.kiln'}, or use `tensorkiln cache tag --delete`."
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
    files = filter(None, map(folder.storage.stat, [HEAD, *version_files(version)]))
    head, latest = folder.head(), max(found.written_ns for found in files) / 1e9
    retired = head.retired.get(version, latest) if head else latest
    in_grace = grace_hours and time.time() < retired + 3600 * grace_hours
    return f"replaced within the last {grace_hours:g} hours" if in_grace else None


def _repacked(folder: Folder, current: Catalogue, done: Collection) -> Catalogue | None:
    if not (last := last_run(folder)) or unfinished_run(folder):
        why = "has an unfinished run" if last else "lost its plan"
        log.warning("%s %s, so nothing is repacked until a run ends.", folder.root, why)
        return None
    dead, tiny = _wasteful(folder, current, last.shard_size or units.DEFAULT_SHARD_ROWS)
    if not dead and len(tiny) < 2:
        return None
    revision = revision_plan(folder, current, dead | tiny)
    if not dead and len(revision.units) >= len(tiny):
        return None
    done.repacked_shards, done.new_shards = sorted(dead | tiny), len(revision.units)
    if folder.dry:
        return None

    def no_model(_: object) -> NoReturn:
        raise KilnError(f"{folder.root} is damaged. Run `tensorkiln cache repair`, then gc again.")

    build_with(folder, revision, no_model, "rows")
    return publish_revision(folder, revision)


def _wasteful(folder: Folder, current: Catalogue, shard_rows: int) -> tuple[set[str], set[str]]:
    """Mostly dead shards, and tiny ones. Copying a tagged or adopted one would free nothing."""
    tagged = {name for one in _tagged(folder, read_tags(folder)) for name in one.files}
    stored, dead, tiny = Inventory(folder, rows=False).shards, set(), set()
    for name, use in current.shards.items():
        if name in tagged or name not in stored or not SHARD_NAME.fullmatch(name):
            continue
        if use.tokens < _MOSTLY_DEAD * stored[name].tokens:
            dead.add(name)
        elif use.rows < _TINY * shard_rows and use.file_bytes < _TINY * units.MAX_SHARD_BYTES:
            tiny.add(name)
    return dead, tiny
