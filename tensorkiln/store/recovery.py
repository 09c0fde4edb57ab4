"""Finding the published version, also after its catalogue or head was lost.

Shards alone never decide what is live: they also hold removed and superseded rows.
"""

import pyarrow as pa

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.progress import log
from tensorkiln.store.catalogue import COLUMNS, Catalogue, read_catalogue, version_of
from tensorkiln.store.folder import Folder
from tensorkiln.store.plan import read_plan
from tensorkiln.store.publish import catalogue_of, commit_version
from tensorkiln.store.rows import Layout
from tensorkiln.store.shards import SHARD_NAME, read_shard


def require_ours(folder: Folder) -> None:
    """Refuse, before anything is written, a folder that is somebody else's or from the future."""
    if folder.root.exists() and not folder.root.is_dir():
        raise InputError(f"{folder.root} is a file. A cache needs a folder.")
    if folder.record("head") or not folder.index.exists():
        return
    index = folder.read_index()
    if index is None:
        if any(map(SHARD_NAME.fullmatch, folder.shard_sizes())):
            return
        raise InputError(f"{folder.index} is not a cache's index. Choose another folder.")
    if not all(map(SHARD_NAME.fullmatch, set(index.values()))):
        raise InputError(
            f"{folder.root} is a cache that tensorkiln did not make, and nothing was changed. "
            "Take it over, without encoding it again, with `tensorkiln cache adopt`."
        )


def published_catalogue(folder: Folder, *, restore: bool) -> Catalogue | None:
    """What readers should see. With `restore`, a catalogue that had to be rebuilt is committed."""
    head = folder.record("head")
    if catalogue := read_catalogue(folder, head.get("version")):
        return catalogue
    plan = read_plan(folder)
    if plan and plan.id == head.get("plan"):
        try:
            catalogue = catalogue_of(folder, plan, save=restore)
        except KilnError:  # shards are lost too, but the plan still says what was live
            version = head["version"]
            return Catalogue(
                plan.rows, version, plan.pipeline, plan.identity, plan.job, plan.layout, {}
            )
    else:
        plan, catalogue = None, _from_index(folder)
    if catalogue and restore:
        commit_version(folder, catalogue, plan)
        log.warning("The catalogue of %s was lost, and has been restored.", folder.root)
    return catalogue


def _from_index(folder: Folder) -> Catalogue | None:
    index = folder.read_index() or {}
    tables, files, about = [], {}, None
    for name in sorted(set(index.values())):
        if shard := read_shard(folder.root / name):
            live = [(row, place) for row, place in shard.rows if index.get(row.id) == name]
            records = [vars(row) | vars(place) for row, place in live]
            tables.append(pa.Table.from_pylist(records, schema=COLUMNS))
            files[name], about = shard.file_bytes, shard.about
    if about is None:
        return None
    rows = pa.concat_tables(tables).sort_by("id")
    if len(rows) < len(index):
        log.warning(
            "%s ids of %s were in shards that are lost. They come back only from their sources.",
            f"{len(index) - len(rows):,}",
            folder.index,
        )
    version, layout = version_of(rows, about["identity"]), Layout(**about["layout"])
    return Catalogue(
        rows, version, about["pipeline"], about["identity"], about["job"], layout, files
    )
