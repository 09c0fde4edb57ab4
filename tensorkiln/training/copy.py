"""Copying a set's version, with the version of each cache that it pins."""

from dataclasses import replace

from tensorkiln.core.files.paths import absolute
from tensorkiln.store.format.folder import LOCK, Folder
from tensorkiln.store.format.versions import Manifest, write_manifest
from tensorkiln.store.upkeep.copy import (
    Copied,
    copy_segments,
    copy_version,
    install,
    require_room_for,
)
from tensorkiln.training.format import CACHES, pin_tag, pins_of
from tensorkiln.training.publish import require_place_for_set


def copy_set(source: Folder, manifest: Manifest, target: Folder, tag: str | None) -> Copied:
    """The copy has all of its caches within it, whether or not the original shares them."""
    require_place_for_set(target)
    require_room_for(manifest, target, tag)
    setup, place, done = manifest.spec.setup, absolute(target.root), Copied(manifest.version)
    own, pins = pin_tag(place, manifest.version), {}
    for name, pin in pins_of(setup).items():
        cache, found = pin.find(source.root, setup)
        inside = Folder(target.root / CACHES / name, target.dry)
        done.add(copy_version(cache, found, inside, own))
        pins[name] = pin._replace(path=f"{CACHES}/{name}", version=found.version)
    if not target.dry:
        with target.storage.lease(LOCK, None, lambda: None):
            spec = replace(
                manifest.spec, setup={**setup, "caches": pins, "tag": own, "place": place}
            )
            moved = Manifest(
                manifest.version, spec, manifest.totals, manifest.table, manifest.shard_table
            )
            copy_segments(source, moved, target)
            write_manifest(target, moved)
            install(moved, target, tag)
    return done
