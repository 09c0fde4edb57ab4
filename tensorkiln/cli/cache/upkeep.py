"""The `cache` commands that keep one sound and small: `verify`, `repair`, `gc` and `tag`."""

import shlex
from dataclasses import asdict
from functools import partial
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from tensorkiln.cli.cache import sets
from tensorkiln.cli.cache.opening import existing
from tensorkiln.cli.shared.output import Dir, DryRunFlag, JsonFlag, show
from tensorkiln.core.checks import require_passed
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.paths import output_path
from tensorkiln.core.progress import log
from tensorkiln.core.settings import Device, Dtype
from tensorkiln.core.wording import counted, listing, readable_bytes, some


def verify(dir: Dir, /, *, json: JsonFlag = False) -> None:
    """Check every stored byte against its checksum. Exits 1 and names the ids if any differs."""
    from tensorkiln.store.upkeep.verify import verify

    if sets.is_set(dir):
        sets.verify(dir, as_json=json)
        return
    found = verify(existing(dir), mark=True)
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

    existing(dir, dry=True)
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
    done = sweep(existing(dir, dry=dry_run), grace_hours=grace_hours)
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
    folder = existing(dir, dry=dry_run)
    if delete:
        version = delete_tag(folder, name)
    elif chosen := of or folder.current():
        version = add_tag(folder, name, chosen)
    else:
        raise InputError(f"{dir} has no current version. Run the command that makes it.")
    verb = ("would name", "would no longer name") if dry_run else ("names", "no longer names")
    result = {"tag": name, "version": version, "deleted": delete, "dry_run": dry_run}
    show(result, f"{dir}: {name!r} {verb[delete]} version {version}.", as_json=json)
