"""Finding the published version, also after some of its files were lost.

Shards alone never decide what is live: they also hold removed and superseded rows.
"""

from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log
from tensorkiln.core.sorting import Sorter
from tensorkiln.core.wording import some
from tensorkiln.store.format import format1
from tensorkiln.store.format.catalogue import Catalogue, Tally
from tensorkiln.store.format.folder import (
    COPIES,
    HEAD,
    INDEX,
    PLAN,
    SEGMENTS,
    TAGS,
    Folder,
    copy_of,
)
from tensorkiln.store.format.index import index_is_current, indexed_version
from tensorkiln.store.format.rows import Row, Spec
from tensorkiln.store.format.segments import is_named
from tensorkiln.store.format.shards import SHARD_NAME, read_shard
from tensorkiln.store.format.tags import editing_tags
from tensorkiln.store.format.versions import (
    Manifest,
    derive,
    manifest_file,
    open_version,
    write_manifest,
)
from tensorkiln.store.write.commit import commit
from tensorkiln.store.write.plan import planned_rows, read_plan


class Damage(NamedTuple):
    restorable: list[str]
    """Files of which one copy is sound."""
    lost: list[str]


def require_ours(folder: Folder) -> None:
    """Refuse, before anything is written, a folder that is somebody else's or from the future."""
    if folder.head() or folder.record(PLAN) or format1.last_run(folder):
        return
    own = sorted(filter(SHARD_NAME.fullmatch, folder.shards()))
    if own:
        read_shard(folder, own[-1])  # for its format version
    index = folder.read_index()
    if index is None and folder.exists(INDEX) and not own:
        raise InputError(f"{folder.root / INDEX} is not a cache's index. Choose another folder.")
    if index and names_others(index):
        raise InputError(
            f"{folder.root} is a cache that tensorkiln did not make, and nothing was changed. "
            "Take it over, without encoding it again, with `tensorkiln cache adopt`."
        )


def require_usable(folder: Folder) -> None:
    """Before writing: the folder is a cache of ours, or holds nothing that is anybody's."""
    if folder.storage.remote and not (folder.exists(HEAD) or folder.storage.list("")):
        return  # spares a dozen requests
    require_ours(folder)
    if _has_records(folder):
        return
    names = sorted(name.removesuffix("/") for name in folder.storage.list(""))
    others = [name for name in names if not name.startswith(".") and name != "lost+found"]
    if others and not any(map(SHARD_NAME.fullmatch, names)):
        raise InputError(
            f"{folder.root} holds other files ({some(others)}), and a cache needs a folder of its "
            f"own. Give --out a new or empty one, such as {folder.root / 'cache'}."
        )


def require_cache(folder: Folder) -> None:
    """Before a lease is taken, so that a mistyped path leaves nothing behind."""
    require_ours(folder)
    if not _has_records(folder):
        raise _unpublished(folder)


def required_version(folder: Folder, *, thorough: bool = False) -> Catalogue:
    if catalogue := published_version(folder, thorough=thorough):
        return catalogue
    raise _unpublished(folder)


def published_version(folder: Folder, *, thorough: bool = False) -> Catalogue | None:
    """What readers should see. Unless the folder is dry, what was lost is written again.

    One with "" among its `files` only says which rows were live, and is not committed.
    """
    restore_records(folder)
    if folder.exists(copy_of(HEAD)) and folder.read_copy(HEAD) != (stored := folder.read(HEAD)):
        folder.put_copy(HEAD, stored or b"")  # a killed commit left it ahead
    head, plan = folder.current(), read_plan(folder)
    for name in [head] if head else [indexed_version(folder), plan.result if plan else None]:
        catalogue = open_version(folder, name)
        if catalogue and not restore(folder, catalogue, thorough=thorough).lost:
            if not (head or folder.dry):
                commit(folder, catalogue, None)
            return catalogue

    index = folder.read_index() or {}
    spec, rows = _indexed_rows(folder, index)
    lost, older = len(index) - len(rows), format1.last_run(folder)
    if plan and not plan.result and not head and names_others(index):  # adopted, with a queue
        return _assembled(folder, plan.spec, planned_rows(folder, plan), placed=False)
    if older and (lost or (head and not index)):
        return _assembled(folder, older.spec, older.rows, placed=False)
    if lost or (head and not index):
        which = f"{lost:,} ids of {folder.root / INDEX} were in shards that are lost"
        which = which if lost else f"Every copy of the catalogue of {folder.root} is lost"
        log.warning("%s. Ids come back only from their sources.", which)
    if spec is None:
        return None
    rebuilt = _assembled(folder, spec, rows, placed=True)
    if head and not lost and index_is_current(folder, head, wanted=True):
        rebuilt.version = head
    if not folder.dry:
        write_manifest(folder, rebuilt)
        commit(folder, rebuilt, head)
        log.warning("The catalogue of %s was lost or damaged, and is restored.", folder.root)
    return rebuilt


def restore_records(folder: Folder) -> list[str]:
    """Write the head and the tags again where only their copy is sound. Returns those."""

    def sound_copy(name: str) -> bytes | None:
        copy = None if folder.record(name) else folder.read_copy(name)
        return copy if folder.unseal(name, copy) else None

    names = list(filter(sound_copy, (HEAD, TAGS)))
    if names:
        with editing_tags(folder):
            for name in names:
                if copy := sound_copy(name):
                    folder.put(name, copy)
    return names


def restore(folder: Folder, catalogue: Catalogue, *, thorough: bool) -> Damage:
    """Write a version's damaged files again, each from its other copy.

    Unless `thorough`, a segment is read only if a copy is gone or is newer than the head.
    """
    damage = Damage([], [])
    if not isinstance(catalogue, Manifest):
        return damage
    listed = {
        at + name: one for at in (SEGMENTS, COPIES) for name, one in folder.storage.list(at).items()
    }
    manifest, since = manifest_file(catalogue.version), 0 if thorough else folder.published_ns()
    for name in [manifest, *sorted(catalogue.segments())]:
        found = listed.get(name), listed.get(copy_of(name))
        if all(one and one.written_ns < since for one in found):
            continue
        first, second = folder.read(name), folder.read_copy(name)
        sound = [
            data
            for data in (first, second)
            if data and (folder.unseal(name, data) if name == manifest else is_named(data, name))
        ]
        if len(sound) == 1:
            (folder.put_copy if sound[0] is first else folder.put)(name, sound[0])
        if len(sound) < 2:
            (damage.restorable if sound else damage.lost).append(name)
    return damage


def names_others(index: dict[str, str]) -> bool:
    return not all(map(SHARD_NAME.fullmatch, set(index.values())))


def _has_records(folder: Folder) -> bool:
    return any(map(folder.exists, (HEAD, copy_of(HEAD), PLAN, format1.PLAN, INDEX)))


def _indexed_rows(folder: Folder, index: dict[str, str]) -> tuple[Spec | None, Sorter[Row]]:
    spec, rows = None, Sorter[Row](attrgetter("id"))
    for name in sorted(set(index.values()) & folder.shards().keys()):
        if shard := read_shard(folder, name):
            spec = shard.spec
            for row in (row for row in shard.rows if index.get(row.id) == name):
                rows.add(row, len(row.source))
    return spec, rows


def _assembled(folder: Folder, spec: Spec, rows: Iterable[Row], *, placed: bool) -> Manifest:
    tally, sizes = Tally(spec), {}
    if not placed:
        folder, rows = Folder(folder.root, True), (row._replace(file="", places=()) for row in rows)

    def counted(row: Row) -> Row:
        if row.file not in sizes:
            shard = read_shard(folder, row.file) if row.file else None
            sizes[row.file] = shard.file_bytes if shard else 0
        tally.count(row, file_bytes=sizes[row.file])
        return row

    return derive(folder, None, map(counted, rows), 0, tally)


def _unpublished(folder: Folder) -> InputError:
    return InputError(
        f"{folder.root} holds no published cache. Check the path, or run the command that makes "
        "it: finished shards are not encoded again."
    )
