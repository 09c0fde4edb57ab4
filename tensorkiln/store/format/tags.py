"""Tags: names for versions, which gc keeps."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files.records import sealed
from tensorkiln.core.wording import some
from tensorkiln.store.format.catalogue import Catalogue
from tensorkiln.store.format.folder import TAGS, Folder, copy_of
from tensorkiln.store.format.versions import VERSION_NAME, list_versions, open_version

TAGS_LEASE = ".kiln/tags.lock"
_TAG_NAME = re.compile(r"\w[\w.+-]{0,99}")


def read_tags(folder: Folder) -> dict[str, str]:
    """Tag -> version. A damaged record is an error: taken as empty, it would let gc loose."""
    exists = folder.exists(TAGS) or folder.exists(copy_of(TAGS))
    record = folder.record_or_copy(TAGS)
    if exists and not record:
        raise KilnError(
            f"{folder.root / TAGS} is damaged, and so is {folder.root / copy_of(TAGS)}. Restore "
            "one, or delete both and tag the versions again."
        )
    return dict(record.get("tags", {}))


@contextmanager
def editing_tags(folder: Folder) -> Iterator[dict[str, str]]:
    """The tags, under a lease of their own, so that tagging does not wait for a long run."""
    with nullcontext() if folder.dry else folder.storage.lease(TAGS_LEASE):
        before = read_tags(folder)
        tags = dict(before)
        yield tags
        if tags != before:
            data = sealed({"tags": tags}, format=1)
            folder.put_copy(TAGS, data)
            folder.put(TAGS, data)


def find_version(folder: Folder, name: str, *, pin: bool = False) -> Catalogue:
    """The version that a tag or a version's own name stands for."""
    version = name if VERSION_NAME.fullmatch(name) else read_tags(folder).get(name)
    if catalogue := open_version(folder, version, pin=pin):
        return catalogue
    names = [*read_tags(folder), *list_versions(folder)]
    if name in names:
        raise KilnError(
            f"The catalogue of {name!r} in {folder.root} is lost or damaged. Run `tensorkiln "
            "cache repair` on the folder, or restore its `.kiln` from a backup."
        )
    raise InputError(f"{folder.root} has no version {name!r}. It has: {some(names, 20) or 'none'}.")


def add_tag(folder: Folder, name: str, version: str) -> str:
    """Returns the version. A tag does not move: a run that names it must stay repeatable."""
    if not _TAG_NAME.fullmatch(name) or VERSION_NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot be a tag. Use up to 100 letters, digits and `_.+-`, and nothing "
            "that looks like a version's own name."
        )
    with editing_tags(folder) as tags:
        found = find_version(folder, version).version
        if tags.setdefault(name, found) != found:
            raise InputError(
                f"{name!r} already names version {tags[name]} of {folder.root}. Choose another "
                "name, or free this one with --delete."
            )
    return found


def delete_tag(folder: Folder, name: str) -> str:
    """Returns the version that it named."""
    with editing_tags(folder) as tags:
        if name not in tags:
            known = some(tags, 20) or "none"
            raise InputError(f"{folder.root} has no tag {name!r}. It has: {known}.")
        return tags.pop(name)
