"""Plan: compare what the changed sources and the model call for with what is stored."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import attrgetter

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.paths import absolute, as_path
from tensorkiln.core.fingerprint import Digests, digest_json
from tensorkiln.core.hub import model_stamps
from tensorkiln.core.progress import log
from tensorkiln.core.sorting import Sorter
from tensorkiln.store.format import format1
from tensorkiln.store.format.catalogue import Catalogue
from tensorkiln.store.format.folder import WORK, Folder
from tensorkiln.store.format.rows import Row, Setup, Spec
from tensorkiln.store.format.segments import DamagedSegmentError
from tensorkiln.store.format.shards import unsound_shards
from tensorkiln.store.format.versions import open_version
from tensorkiln.store.pipeline import READING_RULES, Inputs, Pipeline, SourceReport
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.write import guards
from tensorkiln.store.write.assignment import Assignment
from tensorkiln.store.write.inventory import Inventory
from tensorkiln.store.write.listing import Listing, ListingUpdate
from tensorkiln.store.write.plan import (
    CachePlan,
    bad_rows,
    changes_of,
    is_committed,
    read_plan,
    skipped_inputs,
    write_plan,
)
from tensorkiln.store.write.recovery import published_version

DIGESTS = ".kiln/digests.json"


def inputs_digest(pipeline: Pipeline, settings: CacheSettings) -> str:
    unset = (name for name in settings.later_fields if getattr(settings, name) is None)
    chosen = settings.model_dump(mode="json", exclude={"out", *settings.compute_fields, *unset})
    stamps = pipeline.stamps(settings), model_stamps(settings.model)
    return digest_json([pipeline.name, chosen, stamps, READING_RULES, settings.cutoff])


def current_plan(folder: Folder, inputs: str, *, verify: bool = False) -> CachePlan | None:
    """The stored plan, if nothing that it rests on has changed. Reads stamps and sizes only."""
    plan = read_plan(folder, verify=verify)
    if plan is None or plan.inputs != inputs:
        return None
    if not is_committed(folder, plan) and plan.published != folder.current():
        return None
    version = plan.result or plan.base
    if (catalogue := open_version(folder, version)) is None and version:
        return None
    files = dict(catalogue.files if catalogue else {})
    if not plan.result:
        files = {name: size for name, size in files.items() if name not in plan.damaged}
    return None if unsound_shards(folder, files | plan.files) else plan


def plan_cache(
    pipeline: Pipeline,
    settings: CacheSettings,
    *,
    rebuild: bool = False,
    dry_run: bool = False,
    on_accepted: Callable[[], object] = lambda: None,
    folder: Folder | None = None,
) -> CachePlan:
    """The plan for these settings, made anew only if need be. The caller holds the lease.

    `on_accepted` is called when a new plan's model and recipe are found to need no decision.
    A dry run's rows can be read only through the `folder` that it was made in.
    """
    folder = folder or Folder(settings.out, dry_run)
    for sentence in settings.unused_flags():
        log.warning("%s", sentence)
    # Taken first: a source that changes from here on makes this plan stale, never wrong.
    digest = inputs_digest(pipeline, settings)
    published = published_version(folder)
    if not (published and "" in published.files) and (
        plan := current_plan(folder, digest, verify=True)
    ):
        return plan

    earlier = read_plan(folder)
    last = earlier or format1.last_run(folder) or published
    if last and last.spec.pipeline != pipeline.name:
        other = last.spec.pipeline
        raise InputError(f"{folder.root} is a cache of {other}. Choose another folder.")
    setup = last.spec.setup if last else {}
    inputs = inspect(folder, pipeline, settings, setup)
    spec = Spec(pipeline.name, inputs.identity, inputs.setup, inputs.tensors)
    # A plan that already has this identity is a rebuild that was asked for and not finished.
    asked = rebuild or (last and last.spec.identity == spec.identity)
    if published and published.spec.identity != spec.identity and not asked:
        raise guards.RebuildError(settings, published.spec, spec)
    on_accepted()
    try:
        return make_plan(folder, settings, spec, inputs, digest, published, earlier)
    except DamagedSegmentError:  # start again, trusting nothing that can be worked out
        published = published_version(folder, thorough=True)
        inputs = inspect(folder, pipeline, settings, setup)
        return make_plan(folder, settings, spec, inputs, digest, published, None, anew=True)


def inspect(folder: Folder, pipeline: Pipeline, settings: CacheSettings, setup: Setup) -> Inputs:
    known = folder.record(DIGESTS).get("files")
    digests = Digests(known)
    inputs = pipeline.inspect(settings, setup, digests)
    if digests.seen != known:  # at once: hashing may have taken hours, and a guard may stop the run
        folder.write_record(DIGESTS, {"files": digests.seen}, format=1)
    return inputs


def make_plan(
    folder: Folder,
    settings: CacheSettings,
    spec: Spec,
    inputs: Inputs,
    digest: str,
    published: Catalogue | None,
    earlier: CachePlan | None,
    *,
    anew: bool = False,
) -> CachePlan:
    """Make the plan that workers build."""
    assignment = Assignment(folder, spec, published, Inventory(folder, anew=anew))
    listing, report = _compare(folder, settings, inputs, assignment, earlier)
    skipping = settings.on_error == "skip"
    last_good = skipping and not settings.prune
    assignment.assign(inputs.measure, inputs.order, settings.shard_size, keep_last_good=last_good)
    plan = replace(
        assignment.plan(settings.shard_size, index=not settings.skip_index),
        inputs=digest,
        listing=listing,
        counts=report.counts,
        skipped=report.skipped,
        retry=report.retry,
        bad=assignment.bad,
        max_skipped=settings.max_skipped if skipping else None,
        max_removed=guards.removal_limit(settings.max_removed, len(published or ())),
        prune=settings.prune,
    )
    if inputs.refuse_early:
        guards.require_few_skipped(folder, skipped_inputs(folder, plan), plan.max_skipped)
    guards.require_few_removed(folder, plan.removed_from, len(published or ()), plan.max_removed)
    write_plan(folder, plan)
    folder.delete(folder.names_in(WORK))
    return plan


def _compare(
    folder: Folder,
    settings: CacheSettings,
    inputs: Inputs,
    assignment: Assignment,
    earlier: CachePlan | None,
) -> tuple[Listing, SourceReport]:
    """Tell the assignment of every id that may differ between the sources and the cache."""
    sources, published = inputs.sources, assignment.published
    known = earlier.listing if earlier else None
    if known is None or known.rules != sources.rules:
        known, earlier = Listing(sources.rules), None
    update = ListingUpdate(folder, sources, known)

    base = assignment.base.version if assignment.base else None
    prunes_more = settings.prune and earlier and earlier.kept()
    if earlier and base and base == (earlier.result or earlier.base) and not prunes_more:
        # The listing and the cache differ only in what that plan left undone.
        update.touch([*earlier.retry, *bad_rows(folder, earlier)])
        update.touch(id for id, _ in changes_of(folder, earlier))
    else:
        update.touch_all()
        update.touch(published.ids() if published else ())
    if published and assignment.damaged:
        update.touch(row.id for row in published.rows() if row.file in assignment.damaged)

    absent: Sorter[Row] = Sorter(attrgetter("id"))
    unplaced: Sorter[Row] = Sorter(attrgetter("id"))

    def unlisted(id: str, origin: str | None) -> None:
        if old := assignment.old(id):  # its origin is the file that first had it, not the last
            row = old._replace(origin=origin or old.origin)
            (absent if origin else unplaced).add(row, len(old.source))

    forget = settings.prune and settings.on_error != "skip"
    listing = update.finish(assignment.want, unlisted, forget=forget)
    report = sources.conclude(listing.rows)
    spared = set(_maybe_unread({row.origin for row in absent}, report))
    for row in absent:
        pruned = settings.prune and row.origin not in spared
        assignment.remove(row) if pruned else assignment.want(row)
    for row in unplaced:  # any skipped file may hold it
        assignment.remove(row) if settings.prune and not report.unread else assignment.want(row)
    return listing, report


def _maybe_unread(origins: set[str | None], report: SourceReport) -> Iterator[str | None]:
    """Of the files that absent rows came from, those that a skipped file or folder may be."""
    if not report.unread:
        return
    paths = {one: as_path(absolute(one)) for one in origins if one}
    places = {one: {str(path), *map(str, path.parents)} for one, path in paths.items()}
    unread, read = (set(map(absolute, some)) for some in (report.unread, report.origins))
    # One that gave no rows under its path may be any file that has moved or been renamed.
    moved = unread.difference(*places.values())
    for one in origins:
        if not one or unread & places[one] or (moved and str(paths[one]) not in read):
            yield one
