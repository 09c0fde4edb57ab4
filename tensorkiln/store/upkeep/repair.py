"""Repair: build damaged shards again, copying their good rows and encoding the rest."""

from dataclasses import dataclass, field

from tensorkiln.core.errors import KilnError
from tensorkiln.core.wording import listing, some
from tensorkiln.store.format.catalogue import Catalogue
from tensorkiln.store.format.folder import DAMAGE, Folder
from tensorkiln.store.format.index import export_index
from tensorkiln.store.format.shards import unsound_shards
from tensorkiln.store.format.tags import editing_tags
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.update import writing
from tensorkiln.store.upkeep.revision import index_wanted, publish_revision, revision_plan
from tensorkiln.store.upkeep.verify import Verification, verify
from tensorkiln.store.write.claims import build_units
from tensorkiln.store.write.plan import CachePlan, bad_rows, receipts
from tensorkiln.store.write.publish import store_version
from tensorkiln.store.write.recovery import required_version, restore

_REMEDY = (
    "If the model or the sources have moved, run the command that makes this cache with their "
    "new paths: that repairs the current version too."
)


@dataclass
class Repair:
    version: str
    damaged: dict[str, str]
    ids: list[str]
    """Those whose bytes were wrong or gone."""
    restored: list[str]
    """The catalogue and the index, where they were lost or damaged."""
    encoded: int = 0
    copied: int = 0
    moved_tags: dict[str, str] = field(default_factory=dict)
    """Tag -> the version that now holds its rows."""


def repair(pipeline: Pipeline, settings: CacheSettings, *, dry_run: bool = False) -> Repair:
    """Repair the current version and every tagged one. Only `out` and the device settings count."""
    folder = Folder(settings.out)
    if dry_run:
        return _intended(verify(folder, mark=False))
    with writing(folder):
        found = verify(folder, mark=True)
        done, current = _intended(found), required_version(folder, thorough=True)
        versions = [current, *filter(None, found.tagged.values())]
        # Read whole just now: such a file was restored from a backup since it was marked.
        sound = {name for one in versions for name in one.files} - found.damaged.keys() - {""}
        folder.delete(DAMAGE + name for name in sound)

        def rebuilt(catalogue: Catalogue) -> CachePlan:
            plan = _build(pipeline, settings, catalogue)
            done.encoded += sum(receipt.encoded for receipt in receipts(folder, plan))
            done.copied += sum(receipt.copied for receipt in receipts(folder, plan))
            return plan

        repaired = {}
        if unsound_shards(folder, current.files):
            repaired[current.version] = publish_revision(folder, rebuilt(current)).version
        elif not found.index_sound:
            export_index(folder, current, wanted=index_wanted(folder))
        done.version = repaired.get(current.version, current.version)

        for name, catalogue in found.tagged.items():
            if catalogue is None:
                continue
            restore(folder, catalogue, thorough=True)
            if catalogue.version not in repaired and unsound_shards(folder, catalogue.files):
                repaired[catalogue.version] = store_version(folder, rebuilt(catalogue)).version
            if (version := repaired.get(catalogue.version, catalogue.version)) != catalogue.version:
                with editing_tags(folder) as tags:
                    if tags.get(name) == catalogue.version:
                        tags[name] = done.moved_tags[name] = version
    if lost := [name for name, catalogue in found.tagged.items() if catalogue is None]:
        raise KilnError(
            f"The catalogue of the tag {some(lost)} is lost or damaged, and nothing else lists its "
            f"rows. Restore {folder.root / '.kiln'}, or use `tensorkiln cache tag --delete`. "
            "Everything else is repaired."
        )
    return done


def _intended(found: Verification) -> Repair:
    records = {"catalogue": found.catalogue_sound, "index.json": found.index_sound}
    return Repair(
        found.current.version,
        found.damaged,
        found.lost_ids,
        [name for name, sound in records.items() if not sound],
    )


def _build(pipeline: Pipeline, settings: CacheSettings, catalogue: Catalogue) -> CachePlan:
    folder = Folder(settings.out)
    plan = revision_plan(folder, catalogue)
    try:
        build_units(pipeline, settings, plan)
    except KilnError as error:
        raise KilnError(
            f"Version {catalogue.version} of {folder.root} was not repaired: {error}\n{_REMEDY}"
        ) from error
    if refused := bad_rows(folder, plan):
        problems = [f"{id}: {why}" for id, why in refused.items()]
        raise KilnError(f"{listing('These cannot be encoded again:', problems)}\n{_REMEDY}")
    return plan
