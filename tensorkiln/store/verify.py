"""Verify: read every byte of a cache, and hold it against its checksum."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

from tensorkiln.core.checks import Check
from tensorkiln.core.progress import progress
from tensorkiln.core.wording import some
from tensorkiln.store.catalogue import Catalogue, read_catalogue
from tensorkiln.store.folder import Folder
from tensorkiln.store.index import wants_index
from tensorkiln.store.inventory import in_files, mark_damaged, marked_damaged
from tensorkiln.store.recovery import required_catalogue
from tensorkiln.store.rows import Layout, checksum, values
from tensorkiln.store.shards import SHARD_NAME, Place, read_bytes, read_checked, read_shard
from tensorkiln.store.tags import read_tags
from tensorkiln.store.views import pin

_READERS = 4
_LOST = "its catalogue is lost or damaged"
_STRAYS = "index.json is lost, or does not list the current version"


@dataclass(frozen=True)
class Findings:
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
        tags: dict[str, list[str]] = {"damaged": [], "lost": []}
        for name, catalogue in self.tagged.items():
            if catalogue is None:
                tags["lost"].append(name)
            elif catalogue.files.keys() & self.damaged.keys():
                tags["damaged"].append(name)
        shards = [f"{name} {problem}" for name, problem in self.damaged.items()]
        ids = self.lost_ids
        return [
            Check.of_offenders("shards_whole", list(self.damaged), "; ".join(shards[:20])),
            Check.of_offenders(
                "tensors_intact", ids, f"the bytes of {some(ids, 20)} are wrong or gone"
            ),
            Check.of_offenders(
                "catalogue_intact", ["catalogue"] * (not self.catalogue_sound), _LOST
            ),
            Check.of_offenders("index_matches", ["index.json"] * (not self.index_sound), _STRAYS),
            Check.of_offenders(
                "tags_whole", tags["damaged"], f"{some(tags['damaged'])} need those shards"
            ),
            Check.of_offenders("tags_listed", tags["lost"], f"{some(tags['lost'])}: {_LOST}"),
            Check.of_offenders(
                "unneeded_shards_whole",
                self.unneeded,
                f"{some(self.unneeded)}: damaged, but in no current or tagged version",
                blocking=False,
            ),
        ]


def verify(folder: Folder, *, mark: bool) -> Findings:
    """It needs no lock. With `mark`, the next plan builds the damaged shards again."""
    head = folder.record("head")
    with pin(folder, head.get("version", "")) or nullcontext():
        current = required_catalogue(folder, restore=False)
        catalogue_sound = read_catalogue(folder, head.get("version"), verify=True) is not None
        index_sound = _index_matches(folder, current)
        index_sound |= folder.record("head") != head  # a writer has published beside this
        tagged = {
            name: current
            if version == current.version
            else read_catalogue(folder, version, verify=True)
            for name, version in read_tags(folder).items()
        }
        versions = {one.version: one for one in (current, *tagged.values()) if one}
        needed = {name for catalogue in versions.values() for name in catalogue.files}
        # Dead rows too: undoing an edit brings one back without reading it.
        own = {name for name in folder.shard_sizes() if is_ours(folder, name)}
        names = sorted(needed | (own - marked_damaged(folder)))
        problems = dict(_problems(folder, names))
        damaged = {name: problem for name, problem in problems.items() if name in needed}
        lost = {id for one in versions.values() for id in _lost_ids(folder, one, list(damaged))}
    unneeded = [name for name in problems if name not in needed and (folder.root / name).exists()]
    if mark:
        with suppress(OSError):  # a reader without write access may verify too
            for name in (*damaged, *unneeded):
                mark_damaged(folder, name)
    return Findings(
        current, tagged, len(names), damaged, unneeded, sorted(lost), catalogue_sound, index_sound
    )


def is_ours(folder: Folder, name: str) -> bool:
    return bool(SHARD_NAME.fullmatch(name)) or (folder.adopted / f"{name}.json").exists()


def _problems(folder: Folder, names: list[str]) -> Iterator[tuple[str, str]]:
    pool = ThreadPoolExecutor(_READERS)
    try:
        with progress("Verifying", len(names), "shards") as advance:
            for name, problem in zip(
                names, pool.map(partial(_problem, folder), names), strict=True
            ):
                advance(1)
                if problem:
                    yield name, problem
    finally:
        pool.shutdown(cancel_futures=True)


def _problem(folder: Folder, name: str) -> str | None:
    try:
        with (folder.root / name).open("rb", buffering=0) as file:
            shard = read_shard(folder.root / name)
            if shard is None:
                return "has a damaged header"
            size = file.seek(0, 2)
            if size != shard.file_bytes:
                return "is cut short" if size < shard.file_bytes else "has grown"
            token_bytes = Layout(**shard.about["layout"]).token_bytes
            for row, place in sorted(shard.rows, key=lambda pair: pair[1].offset):
                data = read_bytes(file.fileno(), place.offset, row.length * token_bytes)
                if data is None or checksum(data) != place.checksum:
                    return "fails a checksum"
    except FileNotFoundError:
        return "is missing"
    return None


def _lost_ids(folder: Folder, catalogue: Catalogue, damaged: list[str]) -> list[str]:
    rows = catalogue.rows.select(["id", "length", "file", "offset", "checksum"])
    lost = []
    for batch in in_files(rows, damaged).to_batches(65_536):
        for row in batch.to_pylist():
            place = Place(row["file"], row["offset"], row["checksum"])
            count = row["length"] * catalogue.layout.token_bytes
            if read_checked(folder.root, place, count) is None:
                lost.append(row["id"])
    return lost


def _index_matches(folder: Folder, catalogue: Catalogue) -> bool:
    if not wants_index(folder):
        return True
    index, rows = folder.read_index() or {}, catalogue.rows
    entries = zip(values(rows["id"]), values(rows["file"]), strict=True)
    return len(index) == len(rows) and all(index.get(id) == name for id, name in entries)
