"""A set is stored as a cache's catalogue is, with a row for each sample and no shards.

Its setup pins one version of each cache, by a tag in that cache. So gc spares the version, and
`cache repair`, which moves tags, repairs the set too.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files.paths import absolute, as_path, in_bucket
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.formats import require_known_format
from tensorkiln.store.format.catalogue import Catalogue
from tensorkiln.store.format.folder import HEAD, Folder, copy_of
from tensorkiln.store.format.rows import TRAINING_SET, Row, Setup
from tensorkiln.store.format.tags import find_version, read_tags
from tensorkiln.store.format.versions import Manifest, open_version

FORMAT = 1
CACHES = "caches"
LATENTS, FEATURES = "latents", "features"
"""The names of two caches. Each text cache has that of its recipe."""


class Sample(NamedTuple):
    """A row's `info`."""

    picture: str
    """Its id in the caches of latents and features."""
    captions: list[str]
    """Their ids in the text caches."""
    repeats: int
    shapes: list[list[int]]
    """The latent's frames, height and width at each resolution."""

    @classmethod
    def of(cls, row: Row) -> Self:
        return cls(*json.loads(row.info or ""))


class Pin(NamedTuple):
    path: str
    """From the set's folder, unless only one of the two is in a bucket."""
    version: str
    content: str

    def folder(self, root: Path, setup: Setup) -> Folder:
        """A shared cache may have moved with the set, or stayed where it was."""
        if self.is_inside:
            return Folder(root / self.path)
        if in_bucket(self.path) or os.path.isabs(self.path):
            return Folder(as_path(self.path))
        near, old = (
            Folder(as_path(absolute(f"{base}/{self.path}"))) for base in (root, setup["place"])
        )
        return near if setup["tag"] in read_tags(near) or not old.current() else old

    @property
    def is_inside(self) -> bool:
        return self.path.startswith(f"{CACHES}/")

    def find(self, root: Path, setup: Setup) -> tuple[Folder, Catalogue]:
        folder = self.folder(root, setup)
        for version in (read_tags(folder).get(setup["tag"]), self.version):
            catalogue = open_version(folder, version, pin=True)
            if catalogue and content_of(catalogue) == self.content:
                return folder, catalogue
        raise KilnError(
            f"{root} needs version {self.version} of the cache {folder.root}, which is not there. "
            "Restore that folder, or run `tensorkiln prepare` again."
        )


def path_from(place: str, cache: Path) -> str:
    own = absolute(cache)
    if not in_bucket(place) and not in_bucket(own):
        return os.path.relpath(own, place)
    return own.removeprefix(f"{place}/")


def pin_tag(place: str, version: str) -> str:
    return f"set-{digest_json([place, version])[:16]}"


def content_of(catalogue: Catalogue) -> str:
    """The same wherever the tensors lie."""
    return digest_json([catalogue.spec.identity, catalogue.totals.content])


def pins_of(setup: Mapping[str, Any]) -> dict[str, Pin]:
    return {name: Pin(*pin) for name, pin in setup["caches"].items()}


def current_set(folder: Folder) -> Manifest | None:
    """None where the folder has no published version, or none that can be read."""
    return _as_set(folder, open_version(folder, folder.current(), pin=True))


def open_set(folder: Folder, version: str | None) -> Manifest:
    found = _as_set(folder, find_version(folder, version, pin=True)) if version else None
    # The second look is for a version that was replaced and collected just now.
    if found := found or current_set(folder) or current_set(folder):
        return found
    lost = folder.exists(HEAD) or folder.exists(copy_of(HEAD))
    raise InputError(
        f"{folder.root} {'has lost its catalogue' if lost else 'holds no training set'}. Check "
        "the path, or run `tensorkiln prepare`: nothing that is stored is encoded again."
    )


def _as_set(folder: Folder, catalogue: Catalogue | None) -> Manifest | None:
    if catalogue is None:
        return None
    if catalogue.spec.pipeline != TRAINING_SET or not isinstance(catalogue, Manifest):
        raise InputError(
            f"{folder.root} is a cache of {catalogue.spec.pipeline}, not a training set. "
            "Choose another folder."
        )
    require_known_format(folder.root, catalogue.spec.setup["format"], FORMAT)
    return catalogue
