"""`tensorkiln cache`: looking after an embedding cache."""

import shlex
from dataclasses import asdict
from datetime import datetime
from functools import partial
from itertools import islice
from json import dumps
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter, validators

from tensorkiln.cli.shared import sets
from tensorkiln.cli.shared.output import Dir, DryRunFlag, JsonFlag, show
from tensorkiln.core.checks import require_passed
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.paths import output_path
from tensorkiln.core.progress import log
from tensorkiln.core.settings import Device, Dtype
from tensorkiln.core.wording import counted, listing, readable_bytes, some
from tensorkiln.store.format.catalogue import Catalogue
from tensorkiln.store.format.folder import Folder

cache = App(
    name="cache",
    help="Look after a cache or a training set.",
    version_flags=[],
    # Parsing inherits this from the program, but the generated manual does not.
    default_parameter=Parameter(negative=()),
)


cache.command(
    "tensorkiln.cli.copy:copy", name="copy", help="Copy a version between folders and buckets."
)


@cache.command
def info(dir: Dir, /, *, json: JsonFlag = False) -> None:
    """Show the recipe, versions, counts, and live and dead bytes."""
    from tensorkiln.store.upkeep.summary import summarise

    if sets.is_set(dir):
        sets.info(dir, as_json=json)
        return
    facts = summarise(_existing(dir, dry=True))
    model = facts["model"] or {}
    lines = [
        f"{dir}: a cache of {facts['pipeline']}, with {counted(facts['rows'], 'ids')} and "
        f"{facts['tokens']:,} tokens",
        *(
            f"tensor {one['name']}: [{', '.join(map(str, one['shape']))}] {one['dtype']}"
            + ", stored as int8" * one["int8"]
            for one in facts["tensors"]
        ),
        f"model: {model.get('name')}" + (f" at {model['commit']}" if model.get("commit") else ""),
        *(f"  {name}: {dumps(one, ensure_ascii=False)}" for name, one in facts["identity"].items()),
        f"live: {readable_bytes(facts['live_bytes'])} in {counted(facts['shards'], 'shards')}",
        f"dead: {readable_bytes(facts['dead_bytes'])}, with "
        + counted(facts["dead_shards"], "whole shards"),
        "versions:",
        *map(_version_line, facts["versions"]),
    ]
    if facts["damaged_shards"]:
        lines.append(f"damaged: {some(facts['damaged_shards'])}. Run `tensorkiln cache repair`.")
    if facts["pending_units"] is not None:
        lines.append(
            f"A run is unfinished, with {counted(facts['pending_units'], 'units')} to build."
        )
    show(facts, "\n".join(lines), as_json=json)


@cache.command
def ls(
    dir: Dir,
    pattern: str | None = None,
    /,
    *,
    contains: str | None = None,
    version: str | None = None,
    limit: Annotated[int | None, Parameter(validator=validators.Number(gte=0))] = None,
    json: JsonFlag = False,
) -> None:
    """List ids with their shape and source.

    Parameters
    ----------
    pattern
        Only the ids that match this, with * and ? as in a shell. Quote it.
    contains
        Only the rows whose source has this text, in any case.
    version
        A version or a tag. Default: the current version.
    limit
        Stop after this many rows.
    """
    from tensorkiln.store.upkeep.browse import matching_rows

    catalogue = _version(dir, version)
    kinds, rows = catalogue.spec.tensors, islice(matching_rows(catalogue, pattern, contains), limit)
    count = 0
    if json:  # row by row, since there may be more than fit in memory
        print(f'{{"version": "{catalogue.version}", "rows": [', end="")
    for count, row in enumerate(rows, 1):
        shapes = {kind.name: kind.shape_of(row) for kind in kinds}
        shape = shapes[kinds[0].name]
        if json:
            entry = {"id": row.id, "shape": shape, "shapes": shapes, "source": row.source}
            print(", " * (count > 1) + dumps(entry), end="")
        else:
            print(_on_one_line(row.id), shape, _on_one_line(row.source), sep="\t")
    if json:
        print(f'], "count": {count}}}')
    elif not count and limit != 0:
        log.warning("None of the %s matches.", counted(len(catalogue), "ids"))


@cache.command
def diff(dir: Dir, a: str, b: str | None = None, /, *, json: JsonFlag = False) -> None:
    """Show the ids that were added, changed and removed between two versions.

    Parameters
    ----------
    a
        The earlier version, or its tag.
    b
        The later one. Default: the current version.
    """
    from tensorkiln.store.upkeep.browse import changed_ids
    from tensorkiln.store.write.guards import differences

    old, new = _version(dir, a), _version(dir, b)
    found, reasons = changed_ids(old, new), differences(old.spec, new.spec)
    counts = ", ".join(f"{len(ids):,} {how}" for how, ids in found.items())
    lines = [f"{dir}: from version {old.version} to {new.version}, {counts}."]
    if reasons:
        lines.append(listing("The model or recipe differs, which changes every id:", reasons))
    lines += [listing(f"{how}:", list(map(_on_one_line, ids))) for how, ids in found.items() if ids]
    result = {"from": old.version, "to": new.version, **found, "identity_changes": reasons}
    show(result, "\n".join(lines), as_json=json)


@cache.command
def verify(dir: Dir, /, *, json: JsonFlag = False) -> None:
    """Check every stored byte against its checksum. Exits 1 and names the ids if any differs."""
    from tensorkiln.store.upkeep.verify import verify

    if sets.is_set(dir):
        sets.verify(dir, as_json=json)
        return
    found = verify(_existing(dir), mark=True)
    checks, repairing = found.checks(), shlex.join(["tensorkiln", "cache", "repair", str(dir)])
    require_passed(f"{dir} is damaged. Repair it with `{repairing}`.", checks)
    for check in checks:
        if not check.passed:
            log.warning("%s. `tensorkiln cache gc` removes them.", check.detail)
    rows, version = len(found.current), found.current.version
    result = {"version": version, "rows": rows, "shards": found.shards, "tags": list(found.tagged)}
    text = f"{dir} is intact: {counted(rows, 'ids')} of version {version}, "
    text += f"and {counted(found.shards, 'shards')}."
    show(result | {"checks": [asdict(check) for check in checks]}, text, as_json=json)


@cache.command
def repair(
    dir: Dir,
    /,
    *,
    device: Device = "auto",
    compute_dtype: Literal["auto", Dtype] = "auto",
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> None:
    """Verify, restore lost records, and encode only the damaged tensors again.

    Parameters
    ----------
    device
        Where the model runs.
    compute_dtype
        The type that the model runs in. By default, the one that the cache was computed in.
    """
    from tensorkiln.pipelines import repair_cache

    _existing(dir, dry=True)
    repair_one = partial(repair_cache, device=device, compute_dtype=compute_dtype, dry_run=dry_run)
    done = (
        sets.repair(dir, repair_one, dry_run=dry_run)
        if sets.is_set(dir)
        else repair_one(output_path(dir))
    )
    lines = [f"{name} {problem}." for name, problem in done.damaged.items()]
    if done.restored:
        lines.append(f"{'Would restore' if dry_run else 'Restored'}: {', '.join(done.restored)}.")
    if dry_run and done.ids:
        lines.append(f"Would make {counted(len(done.ids), 'tensors')} again: {some(done.ids, 20)}.")
    if done.encoded or done.copied:
        lines.append(f"Encoded {done.encoded:,} and copied {done.copied:,}.")
    lines += [f"The tag {name!r} now names {to}." for name, to in done.moved_tags.items()]
    lines.append(f"{dir}: version {done.version}{'' if lines else ', nothing to repair'}.")
    show(asdict(done) | {"dry_run": dry_run}, "\n".join(lines), as_json=json)


@cache.command
def gc(
    dir: Dir,
    /,
    *,
    grace_hours: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 24,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> None:
    """Delete what no version needs, and repack mostly dead or tiny shards. It needs no model.

    Parameters
    ----------
    grace_hours
        How long a replaced version is kept for trainers that read index.json.
    """
    from tensorkiln.store.upkeep.gc import collect
    from tensorkiln.training.upkeep import collect_set

    sweep = collect_set if sets.is_set(dir) else collect
    done = sweep(_existing(dir, dry=dry_run), grace_hours=grace_hours)
    deleted, repacked = ("Would delete", "Would repack") if dry_run else ("Deleted", "Repacked")
    lines = [
        f"{deleted} {counted(len(done.deleted_versions), 'versions')} and "
        f"{counted(len(done.deleted_shards), 'shards')}: {readable_bytes(done.freed_bytes)}."
    ]
    if done.repacked_shards:
        lines.append(
            f"{repacked} {counted(len(done.repacked_shards), 'shards')} into {done.new_shards:,}. "
            "The old ones go with the last version that needs them."
        )
    lines.append(listing("Kept:", [f"{name}: {why}" for name, why in done.kept_versions.items()]))
    if done.unneeded_adopted:
        lines.append(listing("Adopted, unneeded, and yours to delete:", done.unneeded_adopted))
    show(asdict(done) | {"dry_run": dry_run}, "\n".join(lines), as_json=json)


@cache.command
def tag(
    dir: Dir,
    name: str,
    /,
    *,
    of: str | None = None,
    delete: bool = False,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> None:
    """Name a version and keep it, for `Cache(DIR, version=NAME)`.

    Parameters
    ----------
    name
        The tag.
    of
        The version, or another tag. Default: the current version.
    delete
        Remove the tag, so that gc may take its version.
    """
    from tensorkiln.store.format.tags import add_tag, delete_tag

    if delete and of:
        raise InputError("--delete removes the tag from whatever version it names. Drop --of.")
    folder = _existing(dir, dry=dry_run)
    if delete:
        version = delete_tag(folder, name)
    elif chosen := of or folder.current():
        version = add_tag(folder, name, chosen)
    else:
        raise InputError(f"{dir} has no current version. Run the command that makes it.")
    verb = ("would name", "would no longer name") if dry_run else ("names", "no longer names")
    result = {"tag": name, "version": version, "deleted": delete, "dry_run": dry_run}
    show(result, f"{dir}: {name!r} {verb[delete]} version {version}.", as_json=json)


cache.command(
    "tensorkiln.cli.adopt:adopt",
    name="adopt",
    help="Take over a folder of index.json and bare shards, without encoding it again.\n\n"
    "Give the flags that `tensorkiln embed` will get. A dry run checks the lengths alone.",
)


def _existing(dir: Path, *, dry: bool = False) -> Folder:
    from tensorkiln.store.write.recovery import require_cache

    folder = Folder(output_path(dir), dry)
    require_cache(folder)
    return folder


def _version(dir: Path, name: str | None) -> Catalogue:
    from tensorkiln.store.format.tags import find_version
    from tensorkiln.store.format.versions import open_version
    from tensorkiln.store.write.recovery import required_version

    folder = _existing(dir, dry=True)
    if name is not None:
        return find_version(folder, name, pin=True)
    return open_version(folder, folder.current(), pin=True) or required_version(folder)


def _on_one_line(text: str) -> str:
    return text if text.isprintable() and text else repr(text)


def _version_line(version: dict[str, Any]) -> str:
    facts = [counted(version["rows"], "ids"), *(f"tag {name!r}" for name in version["tags"])]
    if version["current"]:
        facts.append("current")
    elif version["replaced_at"]:
        facts.append(f"replaced {datetime.fromtimestamp(version['replaced_at']):%Y-%m-%d %H:%M}")
    return f"  {version['version']}: {', '.join(facts)}"
