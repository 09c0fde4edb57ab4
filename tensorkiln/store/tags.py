"""Tags: names for versions, which gc keeps."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.locks import holding
from tensorkiln.core.records import write_record
from tensorkiln.core.wording import some
from tensorkiln.store.catalogue import read_catalogue
from tensorkiln.store.folder import VERSION_NAME, Folder

_TAG_NAME = re.compile(r"\w[\w.+-]{0,99}")


def read_tags(folder: Folder) -> dict[str, str]:
    """Tag -> version. A damaged record is an error: taken as empty, it would let gc loose."""
    exists = folder.tags.exists()
    record = folder.record("tags")
    if exists and not record:
        raise KilnError(
            f"{folder.tags} is damaged. Restore it, or delete it and tag its versions again."
        )
    return dict(record.get("tags", {}))


@contextmanager
def editing_tags(folder: Folder) -> Iterator[dict[str, str]]:
    """The tags, under a lock of their own, so that tagging does not wait for a long run."""
    with holding(folder.kiln / "tags.lock"):
        before = read_tags(folder)
        tags = dict(before)
        yield tags
        if tags != before:
            write_record(folder.tags, {"tags": tags})


def find_version(folder: Folder, name: str) -> str:
    """The version that a tag or a version's own name stands for."""
    version = name if VERSION_NAME.fullmatch(name) else read_tags(folder).get(name)
    if version is None or not folder.catalogue(version).exists():
        raise unknown_version(folder, name)
    return version


def unknown_version(folder: Folder, name: str) -> KilnError:
    tags = read_tags(folder)
    if name in tags or name in folder.versions():
        return KilnError(
            f"{folder.catalogue(tags.get(name, name))}, the catalogue of {name!r}, is lost or "
            "damaged. Run `tensorkiln cache repair` on the folder, or restore the file."
        )
    names = some([*tags, *folder.versions()], 20) or "none"
    return InputError(f"{folder.root} has no version {name!r}. It has: {names}.")


def add_tag(folder: Folder, name: str, version: str, *, dry_run: bool = False) -> str:
    """Returns the version. A tag does not move: a run that names it must stay repeatable."""
    if not _TAG_NAME.fullmatch(name) or VERSION_NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot be a tag. Use up to 100 letters, digits and `_.+-`, and nothing "
            "that looks like a version's own name."
        )

    def add(tags: dict[str, str]) -> str:
        found = find_version(folder, version)
        if read_catalogue(folder, found, verify=True) is None:
            raise unknown_version(folder, version)
        if tags.setdefault(name, found) != found:
            raise InputError(
                f"{name!r} already names version {tags[name]} of {folder.root}. Choose another "
                "name, or free this one with --delete."
            )
        return found

    if dry_run:
        return add(read_tags(folder))
    with editing_tags(folder) as tags:
        return add(tags)


def delete_tag(folder: Folder, name: str, *, dry_run: bool = False) -> str:
    """Returns the version that it named."""
    tags = read_tags(folder)
    if name not in tags:
        raise InputError(f"{folder.root} has no tag {name!r}. It has: {some(tags, 20) or 'none'}.")
    if not dry_run:
        with editing_tags(folder) as stored:
            stored.pop(name, None)
    return tags[name]
