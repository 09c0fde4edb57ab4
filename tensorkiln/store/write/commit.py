"""The one conditional write that makes a version current."""

import time

from tensorkiln.core.errors import KilnError
from tensorkiln.core.files.records import sealed
from tensorkiln.store.format import format1
from tensorkiln.store.format.catalogue import Catalogue
from tensorkiln.store.format.folder import FORMAT, HEAD, TAGS, Folder, Head, copy_of
from tensorkiln.store.format.tags import editing_tags
from tensorkiln.store.format.versions import list_versions


def commit(folder: Folder, catalogue: Catalogue, replaces: str | None) -> None:
    """`replaces` is the version that the caller took to be current."""
    stored, head = folder.read(HEAD), folder.head() or Head("")
    kept = set(list_versions(folder))
    retired = head.retired | {head.version: time.time()}
    retired = {name: at for name, at in retired.items() if name in kept - {catalogue.version}}
    next_unit = max([head.next_unit, *(use.unit + 1 for use in catalogue.shards.values())])
    new = Head(catalogue.version, next_unit, retired, head.commits + 1)
    data = sealed(vars(new) | format1.head_fields(folder), FORMAT)
    unchanged = (head.version or None) == replaces
    if unchanged:
        folder.put_copy(HEAD, data)  # first, so that a copy is never behind
    if not (unchanged and folder.storage.swap(HEAD, stored, data)):
        raise KilnError(f"Another writer published {folder.root} meanwhile. Run again.")
    if folder.exists(TAGS) and not folder.exists(copy_of(TAGS)):
        with editing_tags(folder):
            folder.put_copy(TAGS, folder.read(TAGS) or b"")
