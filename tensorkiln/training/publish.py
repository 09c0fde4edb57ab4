"""Publish: pin a version of each cache, and commit them together with the samples."""

from collections.abc import Iterable, Mapping

import pyarrow as pa

from tensorkiln.core.files.paths import absolute
from tensorkiln.core.files.records import Json
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.store.format.catalogue import Catalogue, Totals
from tensorkiln.store.format.folder import SEGMENTS, Folder
from tensorkiln.store.format.rows import TRAINING_SET, Row, Spec, text_hash
from tensorkiln.store.format.segments import Record
from tensorkiln.store.format.tables import Table
from tensorkiln.store.format.tags import editing_tags, find_version
from tensorkiln.store.format.versions import Manifest, row_columns, write_manifest
from tensorkiln.store.write.commit import commit
from tensorkiln.store.write.recovery import require_usable
from tensorkiln.training.format import (
    CACHES,
    FORMAT,
    LATENTS,
    Pin,
    Sample,
    content_of,
    path_from,
    pin_tag,
)


def publish_set(
    folder: Folder, caches: Mapping[str, tuple[Folder, Catalogue]], rows: Iterable[Row], facts: Json
) -> Manifest:
    """The caller holds the set's lease. The rows are sorted."""
    totals = Totals()

    def counted(row: Row) -> Row:
        totals.rows += 1
        totals.tokens += row.length
        totals.content = (totals.content + text_hash(f"{row.id} {row.key} {row.source}")) % 2**64
        return row

    table = Table(folder).updated(map(counted, rows), 0, SEGMENTS, _columns)
    place = absolute(folder.root)
    pins = {
        name: Pin(path_from(place, cache.root), found.version, content_of(found))
        for name, (cache, found) in caches.items()
    }
    identity = {name: dict(found.spec.identity) for name, (_, found) in caches.items()}
    shape = {key: value for key, value in facts.items() if key != "model"}
    version = digest_json([totals.content, pins, shape])[:16]
    tag = pin_tag(place, version)
    setup = facts | {"format": FORMAT, "caches": pins, "tag": tag, "place": place}
    latents = caches[LATENTS][1].spec.tensors[0]._replace(name=LATENTS)
    manifest = Manifest(
        version, Spec(TRAINING_SET, identity, setup, [latents]), totals, table, Table(folder)
    )
    write_manifest(folder, manifest)  # first, so that gc knows of the tags even after a kill
    for cache, found in caches.values():
        with editing_tags(cache) as tags:
            tags[tag] = find_version(cache, found.version).version
    if folder.current() != version:
        commit(folder, manifest, folder.current())
    return manifest


def require_place_for_set(folder: Folder) -> None:
    """A first run that was stopped has left only caches."""
    if not folder.storage.list(f"{CACHES}/{LATENTS}/.kiln/"):
        require_usable(folder)


def _columns(records: list[Record]) -> dict[str, pa.Array]:
    """All that an epoch's order is made from."""
    samples = [Sample.of(Row._make(record)) for record in records]
    shapes = zip(*(sample.shapes for sample in samples), strict=True)
    return row_columns(records) | {
        "hash": pa.array([text_hash(record[0]) for record in records], pa.uint64()),
        "repeats": pa.array([sample.repeats for sample in samples], pa.int64()),
        **{
            f"bucket{number}": pa.array([f << 40 | h << 20 | w for f, h, w in column], pa.int64())
            for number, column in enumerate(shapes)
        },
    }
