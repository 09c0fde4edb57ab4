"""Verify: read every byte of a cache, and hold it against its checksum."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tensorkiln.core.checks import Check
from tensorkiln.core.progress import progress
from tensorkiln.core.s3.client import RefusedError
from tensorkiln.core.wording import some
from tensorkiln.storage.pages import SequentialFile
from tensorkiln.store.format.catalogue import Catalogue
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.index import index_matches
from tensorkiln.store.format.shards import (
    SHARD_NAME,
    adoption_record,
    fetch_row,
    mark_damaged,
    marked_damaged,
    read_row,
    read_shard,
)
from tensorkiln.store.format.tags import read_tags
from tensorkiln.store.format.versions import open_version
from tensorkiln.store.upkeep.revision import index_wanted
from tensorkiln.store.write.recovery import required_version, restore, restore_records

_READERS = 4
_LOST = "its catalogue is lost or damaged"
_STRAYS = "index.json is lost, or does not list the current version"


@dataclass(frozen=True)
class Verification:
    current: Catalogue
    tagged: dict[str, Catalogue | None]
    """None where the tag's catalogue is lost."""
    shards: int
    """How many were read."""
    damaged: dict[str, str]
    """Shard that one of these versions needs -> what is wrong with it."""
    unneeded: list[str]
    """Damaged shards that none of them needs."""
    lost_ids: list[str]
    """Those whose bytes are wrong or gone, in any of the versions."""
    catalogue_sound: bool
    index_sound: bool

    def checks(self) -> list[Check]:
        lost = [name for name, one in self.tagged.items() if one is None]
        tagged = {name: one for name, one in self.tagged.items() if one}
        harmed = [name for name, one in tagged.items() if self.damaged.keys() & one.files.keys()]
        shards = "; ".join([f"{name} {problem}" for name, problem in self.damaged.items()][:20])
        ids, unneeded = self.lost_ids, self.unneeded
        of = Check.of_offenders
        return [
            of("shards_whole", self.damaged, shards),
            of("tensors_intact", ids, f"the bytes of {some(ids, 20)} are wrong or gone"),
            of("catalogue_intact", ["catalogue"] * (not self.catalogue_sound), _LOST),
            of("index_matches", ["index.json"] * (not self.index_sound), _STRAYS),
            of("tags_whole", harmed, f"{some(harmed)} need those shards"),
            of("tags_listed", lost, f"{some(lost)}: {_LOST}"),
            of(
                "unneeded_shards_whole",
                unneeded,
                f"{some(unneeded)}: damaged, but in no current or tagged version",
                blocking=False,
            ),
        ]


def verify(folder: Folder, *, mark: bool) -> Verification:
    """It needs no lease. With `mark`, the next plan builds the damaged shards again."""
    dry, head = Folder(folder.root, dry=True), folder.head()
    current = open_version(dry, head.version if head else None, pin=True)
    catalogue_sound = current is not None and not restore_records(dry)
    if current is None or any(restore(dry, current, thorough=True)):
        current, catalogue_sound = required_version(dry, thorough=True), False
    index_sound = not index_wanted(folder) or index_matches(folder, current)
    index_sound |= folder.head() != head  # a writer has published beside this

    versions, tagged = {current.version: current}, {}
    for name, version in read_tags(folder).items():
        if version not in versions and (catalogue := open_version(dry, version, pin=True)):
            damage = restore(dry, catalogue, thorough=True)
            catalogue_sound &= not damage.restorable or bool(damage.lost)
            versions |= {} if damage.lost else {version: catalogue}
        tagged[name] = versions.get(version)
    needed = {name for catalogue in versions.values() for name in catalogue.files} - {""}
    # Dead rows too: undoing an edit brings one back without reading it.
    own = {name for name in folder.shards() if _is_ours(folder, name)}
    names = sorted(needed | (own - marked_damaged(folder)))
    problems = dict(_problems(folder, names))
    damaged = {name: problem for name, problem in problems.items() if name in needed}
    lost = {
        row.id
        for catalogue in versions.values()
        for row in (catalogue.rows() if damaged else ())
        if row.file in damaged and fetch_row(folder, catalogue.spec, row) is None
    }
    unneeded = [name for name in problems if name not in needed and folder.exists(name)]
    with suppress(OSError, RefusedError):  # a reader without write access may verify too
        for name in (*damaged, *unneeded) if mark else ():
            mark_damaged(folder, name)
    return Verification(
        current, tagged, len(names), damaged, unneeded, sorted(lost), catalogue_sound, index_sound
    )


def _is_ours(folder: Folder, name: str) -> bool:
    return bool(SHARD_NAME.fullmatch(name)) or folder.exists(adoption_record(name))


def _problems(folder: Folder, names: list[str]) -> Iterator[tuple[str, str]]:
    pool = ThreadPoolExecutor(_READERS)
    try:
        with progress("Verifying", len(names), "shards") as advance:
            problems = pool.map(partial(_problem, folder), names)
            for name, problem in zip(names, problems, strict=True):
                advance(1)
                if problem:
                    yield name, problem
    finally:
        pool.shutdown(cancel_futures=True)


def _problem(folder: Folder, name: str) -> str | None:
    with suppress(FileNotFoundError):
        file, shard = folder.storage.open(name), read_shard(folder, name)
        if found := folder.storage.stat(name):
            if shard is None:
                return "has a damaged header"
            if found.size != shard.file_bytes:
                return "is cut short" if found.size < shard.file_bytes else "has grown"
            rows = sorted(shard.rows, key=lambda row: row.places[0][0])
            file = SequentialFile(file) if folder.storage.remote else file
            sound = all(read_row(file, shard.spec, row) for row in rows)
            return None if sound else "fails a checksum"
    return "is missing"
