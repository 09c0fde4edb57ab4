"""Verifying and collecting a set, with its caches."""

from contextlib import nullcontext
from dataclasses import replace

from tensorkiln.core.checks import Check
from tensorkiln.core.errors import KilnError
from tensorkiln.core.files.paths import absolute
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.rows import Spec
from tensorkiln.store.format.tags import editing_tags, read_tags
from tensorkiln.store.format.versions import Manifest, list_versions, open_version
from tensorkiln.store.update import writing
from tensorkiln.store.upkeep.gc import Collection, collect, sweep_versions
from tensorkiln.store.upkeep.verify import verify
from tensorkiln.store.write.recovery import restore, restore_records
from tensorkiln.training.format import open_set, pins_of


def wanted_versions(folder: Folder) -> list[Manifest]:
    """The current one first, and then the tagged ones."""
    return [open_set(folder, name) for name in (None, *read_tags(folder))]


def caches_of(folder: Folder) -> list[Folder]:
    """Those that any version pins, and that are there."""
    versions = filter(None, (open_version(folder, name) for name in list_versions(folder)))
    setups = [version.spec.setup for version in versions]
    found = (pin.folder(folder.root, setup) for setup in setups for pin in pins_of(setup).values())
    return [replace(cache, dry=folder.dry) for cache in dict.fromkeys(found) if cache.current()]


def restore_set(folder: Folder) -> list[str]:
    """Write each damaged file of its catalogues again from its copy. Returns those."""
    names = restore_records(folder)
    for version in wanted_versions(folder):
        damage = restore(folder, version, thorough=True)
        if damage.lost:
            raise KilnError(
                f"{folder.root} has lost {damage.lost[0]} and its copy. Restore one, or run "
                "`tensorkiln prepare`: nothing that is stored is encoded again."
            )
        names += damage.restorable
    return names


def require_caches(folder: Folder) -> None:
    for tag in (None, *read_tags(folder)):
        setup = open_set(folder, tag).spec.setup
        for pin in pins_of(setup).values():
            try:
                pin.find(folder.root, setup)
            except KilnError:
                if tag is None:
                    raise
                raise KilnError(
                    f"The tag {tag!r} of {folder.root} needs version {pin.version} of the cache "
                    f"{pin.folder(folder.root, setup).root}, which is not there. Restore that "
                    "folder, or delete the tag with `tensorkiln cache tag --delete`."
                ) from None


def verify_set(folder: Folder) -> list[Check]:
    require_caches(folder)
    damaged = restore_set(replace(folder, dry=True))
    checks = [Check.of_offenders("catalogue_intact", damaged, "its catalogue is damaged")]
    for cache in caches_of(folder):
        own = verify(cache, mark=True).checks()
        checks += [replace(one, detail=f"{cache.root}: {one.detail}".rstrip(": ")) for one in own]
    return checks


def collect_set(folder: Folder, *, grace_hours: float) -> Collection:
    """A dry run leaves the pins, and so cannot count the shards that they would free."""
    here = absolute(folder.root)

    def unpin(spec: Spec) -> None:
        for pin in pins_of(spec.setup).values():
            cache = replace(pin.folder(folder.root, spec.setup), dry=folder.dry)
            # In a shared cache, the tag of a copied set is still its original's.
            if cache.current() and (spec.setup["place"] == here or pin.is_inside):
                with editing_tags(cache) as tags:
                    tags.pop(spec.setup["tag"], None)

    with nullcontext() if folder.dry else writing(folder):
        current, caches = open_set(folder, None), caches_of(folder)
        done = Collection(current.version)
        sweep_versions(folder, current, grace_hours, done, unpin)
    for cache in caches:
        own = collect(cache, grace_hours=grace_hours)
        done.freed_bytes += own.freed_bytes
        done.new_shards += own.new_shards
        done.deleted_shards += [f"{cache.root.name}/{name}" for name in own.deleted_shards]
        done.repacked_shards += [f"{cache.root.name}/{name}" for name in own.repacked_shards]
    return done
