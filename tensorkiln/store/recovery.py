"""Finding the published version, also after its catalogue or head was lost.

Shards alone never decide what is live: they also hold removed and superseded rows.
"""

import pyarrow as pa

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.progress import log
from tensorkiln.core.records import Json
from tensorkiln.store.catalogue import COLUMNS, Catalogue, read_catalogue, version_of
from tensorkiln.store.folder import Folder
from tensorkiln.store.plan import Plan, read_plan, without_refused
from tensorkiln.store.publish import catalogue_of, commit_version
from tensorkiln.store.rows import Layout, table_of
from tensorkiln.store.shards import SHARD_NAME, read_shard


def require_ours(folder: Folder) -> None:
    """Refuse, before anything is written, a folder that is somebody else's or from the future."""
    if folder.root.exists() and not folder.root.is_dir():
        raise InputError(f"{folder.root} is a file. A cache needs a folder.")
    if folder.record("head") or read_plan(folder):
        return
    own = sorted(filter(SHARD_NAME.fullmatch, folder.shard_sizes()))
    if own:
        read_shard(folder.root / own[-1])  # for its format version
    index = folder.read_index()
    if index is None and folder.index.exists() and not own:
        raise InputError(f"{folder.index} is not a cache's index. Choose another folder.")
    if index and _names_others(index):
        raise InputError(
            f"{folder.root} is a cache that tensorkiln did not make, and nothing was changed. "
            "Take it over, without encoding it again, with `tensorkiln cache adopt`."
        )


def require_cache(folder: Folder) -> None:
    """Before a lock is taken, so that a mistyped path leaves nothing behind."""
    require_ours(folder)
    if not any(path.exists() for path in (folder.head, folder.plan, folder.index)):
        raise _unpublished(folder)


def required_catalogue(folder: Folder, *, restore: bool) -> Catalogue:
    catalogue = published_catalogue(folder, restore=restore)
    if catalogue is None:
        raise _unpublished(folder)
    return catalogue


def published_catalogue(folder: Folder, *, restore: bool) -> Catalogue | None:
    """What readers should see. With `restore`, a catalogue that had to be rebuilt is committed.

    One with no `files` only says which rows were live: some of them are in no shard.
    """
    head = folder.record("head")
    if catalogue := read_catalogue(folder, head.get("version"), verify=True):
        return catalogue
    plan = read_plan(folder, verify=True)
    if plan and plan.id == head.get("plan"):
        try:
            catalogue = catalogue_of(folder, plan, save=restore)
        except KilnError:
            return _as_planned(folder, plan)
    else:
        catalogue, plan = _without_its_plan(folder, head, plan), None
    if catalogue and catalogue.files and restore:
        commit_version(folder, catalogue, plan)
        log.warning("The catalogue of %s was lost or damaged, and is restored.", folder.root)
    return catalogue


def _without_its_plan(folder: Folder, head: Json, plan: Plan | None) -> Catalogue | None:
    """`plan`, if any, is of a run that did not finish, or of a head that is lost."""
    exported = folder.record("index")
    if not head and (kept := read_catalogue(folder, exported.get("version"), verify=True)):
        return kept
    index = folder.read_index() or {}
    if plan and not (head or exported) and _names_others(index):
        return _as_planned(folder, plan)  # adopted, and its queue is not encoded yet
    catalogue = _from_index(folder, index)
    lost = len(index) - (len(catalogue.rows) if catalogue else 0)
    if plan and (lost or (not index and (head or exported))):
        return _as_planned(folder, plan)
    if lost:
        log.warning(
            "%s ids of %s were in shards that are lost. They come back only from their sources.",
            f"{lost:,}",
            folder.index,
        )
    return catalogue


def _names_others(index: dict[str, str]) -> bool:
    return not all(map(SHARD_NAME.fullmatch, set(index.values())))


def _as_planned(folder: Folder, plan: Plan) -> Catalogue:
    rows, version = without_refused(folder, plan), folder.record("head").get("version", "")
    return Catalogue(rows, version, plan.pipeline, plan.identity, plan.job, plan.layout, {})


def _from_index(folder: Folder, index: dict[str, str]) -> Catalogue | None:
    tables, files, about = [], {}, None
    for name in sorted(set(index.values()) & folder.shard_sizes().keys()):
        if shard := read_shard(folder.root / name):
            live = [row for row in shard.records() if index.get(row["id"]) == name]
            tables.append(table_of(live, COLUMNS))
            files[name], about = shard.file_bytes, shard.about
    if about is None:
        return None
    rows = pa.concat_tables(tables).sort_by("id")
    version, layout = version_of(rows, about["identity"]), Layout(**about["layout"])
    return Catalogue(
        rows, version, about["pipeline"], about["identity"], about["job"], layout, files
    )


def _unpublished(folder: Folder) -> InputError:
    return InputError(
        f"{folder.root} holds no published cache. Check the path, or run the command that makes "
        "it: finished shards are not encoded again."
    )
