"""Repair: build damaged shards again, copying their good rows and encoding the rest."""

from dataclasses import dataclass, field

from tensorkiln.core.errors import KilnError
from tensorkiln.core.wording import listing, some
from tensorkiln.store.catalogue import Catalogue
from tensorkiln.store.claims import build_units
from tensorkiln.store.folder import Folder
from tensorkiln.store.index import export_index, wants_index
from tensorkiln.store.inventory import clear_mark, unsound_files
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.plan import Plan, receipts, refused_rows
from tensorkiln.store.publish import catalogue_of, store_catalogue
from tensorkiln.store.recovery import required_catalogue
from tensorkiln.store.revision import publish_revision, revision_plan
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.tags import editing_tags
from tensorkiln.store.update import writing
from tensorkiln.store.verify import Findings, verify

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
    """Mend the current version and every tagged one. Only `out` and the device settings count."""
    folder = Folder(settings.out)
    if dry_run:
        return _intended(verify(folder, mark=False))
    with writing(folder):
        found = verify(folder, mark=True)
        done, current = _intended(found), required_catalogue(folder, restore=True)
        versions = [current, *filter(None, found.tagged.values())]
        # Read whole just now: such a file was restored from a backup since it was marked.
        for name in {name for one in versions for name in one.files} - found.damaged.keys():
            clear_mark(folder, name)

        def rebuilt(catalogue: Catalogue) -> Plan:
            plan = _build(pipeline, settings, catalogue)
            done.encoded += sum(receipt.encoded for receipt in receipts(folder, plan))
            done.copied += sum(receipt.copied for receipt in receipts(folder, plan))
            return plan

        mended = {}
        if not current.files or unsound_files(folder, current.files):
            mended[current.version] = publish_revision(folder, rebuilt(current)).version
        elif not found.index_sound:
            export_index(folder, current, wanted=wants_index(folder))
        done.version = mended.get(current.version, current.version)

        for name, catalogue in found.tagged.items():
            if catalogue is None:
                continue
            if catalogue.version not in mended and unsound_files(folder, catalogue.files):
                whole = catalogue_of(folder, rebuilt(catalogue), save=True)
                store_catalogue(folder, whole)
                mended[catalogue.version] = whole.version
            if (version := mended.get(catalogue.version, catalogue.version)) != catalogue.version:
                with editing_tags(folder) as tags:
                    if tags.get(name) == catalogue.version:
                        tags[name] = done.moved_tags[name] = version
    if lost := [name for name, catalogue in found.tagged.items() if catalogue is None]:
        raise KilnError(
            f"The catalogue of the tag {some(lost)} is lost or damaged, and nothing else lists its "
            f"rows. Restore it in {folder.kiln}, or use `tensorkiln cache tag --delete`. "
            "Everything else is repaired."
        )
    return done


def _intended(found: Findings) -> Repair:
    records = {"catalogue": found.catalogue_sound, "index.json": found.index_sound}
    return Repair(
        found.current.version,
        found.damaged,
        found.lost_ids,
        [name for name, sound in records.items() if not sound],
    )


def _build(pipeline: Pipeline, settings: CacheSettings, catalogue: Catalogue) -> Plan:
    folder = Folder(settings.out)
    plan = revision_plan(folder, catalogue)
    try:
        build_units(pipeline, settings, plan)
    except KilnError as error:
        raise KilnError(
            f"Version {catalogue.version} of {folder.root} was not repaired: {error}\n{_REMEDY}"
        ) from error
    if refused := refused_rows(folder, plan):
        problems = [f"{id}: {why}" for id, why in refused.items()]
        raise KilnError(f"{listing('These cannot be encoded again:', problems)}\n{_REMEDY}")
    return plan
