"""Copying one version to another folder or bucket: verified, and only what is missing there."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import filterfalse

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.files.headers import raw_header
from tensorkiln.core.progress import progress
from tensorkiln.core.threads import in_order
from tensorkiln.store.format.catalogue import Catalogue, Tally
from tensorkiln.store.format.folder import DAMAGE, Folder, copy_of
from tensorkiln.store.format.index import export_index, index_is_current, wants_index
from tensorkiln.store.format.rows import checksum
from tensorkiln.store.format.segments import is_named
from tensorkiln.store.format.shards import SHARD_NAME, adoption_record, read_shard, unsound_shards
from tensorkiln.store.format.tags import add_tag, read_tags
from tensorkiln.store.format.versions import Manifest, derive, open_version, write_manifest
from tensorkiln.store.update import writing
from tensorkiln.store.write.commit import commit
from tensorkiln.store.write.recovery import require_usable

_SHARDS_AT_ONCE = 4  # each is held whole


@dataclass
class Copied:
    version: str
    files: int = 0
    bytes: int = 0
    present: int = 0
    """The files that were there already."""

    def add(self, other: "Copied") -> None:
        self.files += other.files
        self.bytes += other.bytes
        self.present += other.present


def copy_version(source: Folder, catalogue: Catalogue, target: Folder, tag: str | None) -> Copied:
    """It becomes the target's current version."""
    require_usable(target)
    with nullcontext() if target.dry else writing(target):
        require_room_for(catalogue, target, tag)
        _require_free_names(source, catalogue, target)
        lacking = sorted(unsound_shards(target, catalogue.files))
        size = sum(catalogue.files[name] for name in lacking)
        target.storage.require_room(size)
        done = Copied(catalogue.version, len(lacking), size, len(catalogue.files) - len(lacking))
        if target.dry:
            return done
        with progress("Copying", len(lacking), "shards") as advance:
            for _ in in_order(
                lambda name: _copy_shard(source, target, name), lacking, _SHARDS_AT_ONCE
            ):
                advance(1)
        if not isinstance(catalogue, Manifest):  # format 1 is migrated on the way
            catalogue = derive(target, catalogue, [], 0, Tally(catalogue.spec, catalogue))
        else:
            copy_segments(source, catalogue, target)
        install(catalogue, target, tag)
        wanted = wants_index(source) and catalogue.spec.can_index
        if not index_is_current(target, catalogue.version, wanted=wanted):
            export_index(
                target, open_version(target, catalogue.version) or catalogue, wanted=wanted
            )
    return done


def require_room_for(catalogue: Catalogue, target: Folder, tag: str | None) -> None:
    current = open_version(target, target.current())
    if current and current.spec.pipeline != catalogue.spec.pipeline:
        raise InputError(f"{target.root} holds {current.spec.pipeline}. Choose another place.")
    if tag and (taken := read_tags(target).get(tag, catalogue.version)) != catalogue.version:
        raise InputError(
            f"In {target.root}, {tag!r} already names version {taken}. Delete that tag, or give "
            f"--version {catalogue.version} to copy without it."
        )


def _require_free_names(source: Folder, catalogue: Catalogue, target: Folder) -> None:
    """An adopted shard's name says nothing of its content, and one script gives the same names."""
    for name in filterfalse(SHARD_NAME.fullmatch, catalogue.files):
        theirs = target.record(adoption_record(name))
        if (theirs or target.exists(name)) and theirs != source.record(adoption_record(name)):
            raise InputError(f"{target.root} has another {name} of its own. Choose a new place.")


def copy_segments(source: Folder, manifest: Manifest, target: Folder) -> None:
    def copy(name: str) -> None:
        if not (target.exists(name) and target.exists(copy_of(name))):
            readers = source.read, source.read_copy
            data = next((d for read in readers if (d := read(name)) and is_named(d, name)), None)
            if data is None:
                raise _damaged(source, name)
            target.storage.write(name, [data])
            target.put_copy(name, data)

    list(in_order(copy, sorted(manifest.segments()), _SHARDS_AT_ONCE))


def install(manifest: Manifest, target: Folder, tag: str | None) -> None:
    if not open_version(target, manifest.version):
        write_manifest(target, manifest)
    if tag:
        add_tag(target, tag, manifest.version)
    if target.current() != manifest.version:
        commit(target, manifest, target.current())


def _copy_shard(source: Folder, target: Folder, name: str) -> None:
    """The very bytes that are sent are held against the header's digest and the checksums."""
    with suppress(FileNotFoundError):
        shard, file = read_shard(source, name), source.storage.open(name)
        data = memoryview(file.whole())
        header = raw_header(lambda offset, count: bytes(data[offset : offset + count]))
        if shard and len(data) == shard.file_bytes and header == raw_header(file.read):
            for row in shard.rows:
                for kind, (offset, expected) in zip(shard.spec.tensors, row.places, strict=True):
                    if checksum(data[offset:][: kind.stored_bytes(kind.shape_of(row))]) != expected:
                        raise _damaged(source, name)
            if not SHARD_NAME.fullmatch(name):
                target.put(adoption_record(name), source.read(adoption_record(name)) or b"")
            target.storage.write(name, [data])
            target.delete([DAMAGE + name])
            return
    raise _damaged(source, name)


def _damaged(source: Folder, name: str) -> KilnError:
    return KilnError(
        f"{source.root / name} is lost or damaged. Run `tensorkiln cache repair` and `gc` on the "
        "source, then copy again: what was sent is kept."
    )
