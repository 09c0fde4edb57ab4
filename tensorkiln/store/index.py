"""`index.json`: the current version, for readers without tensorkiln."""

import json
from itertools import islice

from tensorkiln.core.atomic import replacing
from tensorkiln.core.fingerprint import digest_file, stamp
from tensorkiln.store.catalogue import Catalogue
from tensorkiln.store.folder import Folder
from tensorkiln.store.plan import read_plan
from tensorkiln.store.rows import values

_INDEX_ROWS_AT_ONCE = 65_536


def wants_index(folder: Folder) -> bool:
    exported = folder.record("index")
    if exported:
        return exported["stamp"] is not None
    plan = read_plan(folder)
    return plan is None or plan.index


def index_is_current(folder: Folder, version: str, *, wanted: bool) -> bool:
    now, exported = stamp(folder.index), folder.record("index")
    if bool(now) != wanted or exported.get("version") != version:
        return False
    # A copy or a chmod of the cache changes the stamp alone.
    return exported["stamp"] == now or (
        wanted and exported.get("digest") == digest_file(folder.index)
    )


def export_index(folder: Folder, catalogue: Catalogue, *, wanted: bool) -> None:
    if wanted:
        _write_index(folder, catalogue)
    else:
        folder.index.unlink(missing_ok=True)  # it would describe an older version
    seal = {"stamp": stamp(folder.index), "digest": digest_file(folder.index) if wanted else None}
    folder.write_record("index", {"version": catalogue.version, **seal})


def _write_index(folder: Folder, catalogue: Catalogue) -> None:
    entries = zip(values(catalogue.rows["id"]), values(catalogue.rows["file"]), strict=True)
    folder.staging.mkdir(exist_ok=True)
    with replacing(folder.index, folder.staging) as temporary, temporary.open("w") as file:
        opening = "{"
        while chunk := dict(islice(entries, _INDEX_ROWS_AT_ONCE)):
            file.write(opening + json.dumps(chunk)[1:-1])
            opening = ", "
        file.write("}\n")
