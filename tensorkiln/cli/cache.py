"""`tensorkiln cache`: looking after an embedding cache."""

import shlex
from dataclasses import asdict
from datetime import datetime
from json import dumps
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter, validators

from tensorkiln.cli.embed import EmbedFlags
from tensorkiln.cli.output import FLAGS, DryRunFlag, JsonFlag, show
from tensorkiln.core.checks import require_passed
from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log
from tensorkiln.core.settings import Device, Dtype
from tensorkiln.core.wording import counted, listing, readable_bytes, some
from tensorkiln.store.folder import Folder

cache = App(name="cache", help="Look after an embedding cache.")
Dir = Annotated[Path, Parameter(help="The cache folder.")]


@cache.command
def info(dir: Dir, /, *, json: JsonFlag = False) -> None:
    """Show the recipe, versions, counts, and live and dead bytes."""
    from tensorkiln.store.summary import summarise

    facts = summarise(_existing(dir))
    layout, model = facts["layout"], facts["model"] or {}
    lines = [
        f"{dir}: a cache of {facts['pipeline']}, with {counted(facts['rows'], 'ids')} and "
        f"{facts['tokens']:,} tokens of "
        f"{layout['width']:,} {layout['dtype']} values",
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
def verify(dir: Dir, /, *, json: JsonFlag = False) -> None:
    """Check every stored byte against its checksum. Exits 1 and names the ids if any differs."""
    from tensorkiln.store.verify import verify

    found = verify(_existing(dir), mark=True)
    checks, repairing = found.checks(), shlex.join(["tensorkiln", "cache", "repair", str(dir)])
    require_passed(f"{dir} is damaged. Mend it with `{repairing}`.", checks)
    for check in checks:
        if not check.passed:
            log.warning("%s. `tensorkiln cache gc` removes them.", check.detail)
    rows, version = len(found.current.rows), found.current.version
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
        The type that the model runs in.
    """
    from tensorkiln.embedders import embedder_named
    from tensorkiln.store.recovery import required_catalogue
    from tensorkiln.store.repair import repair

    embedder = embedder_named(required_catalogue(_existing(dir), restore=False).pipeline)
    # The stored job says the rest, and no source file is listed again.
    settings = embedder.settings.model_construct(
        model="", out=dir, device=device, compute_dtype=compute_dtype
    )
    done = repair(embedder.pipeline, settings, dry_run=dry_run)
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
    from tensorkiln.store.gc import collect

    done = collect(_existing(dir), grace_hours=grace_hours, dry_run=dry_run)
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
    from tensorkiln.store.tags import add_tag, delete_tag

    folder = _existing(dir)
    if delete:
        version = delete_tag(folder, name, dry_run=dry_run)
    elif chosen := of or folder.record("head").get("version"):
        version = add_tag(folder, name, chosen, dry_run=dry_run)
    else:
        raise InputError(f"{dir} has no current version. Run the command that makes it.")
    verb = ("would name", "would no longer name") if dry_run else ("names", "no longer names")
    result = {"tag": name, "version": version, "deleted": delete, "dry_run": dry_run}
    show(result, f"{dir}: {name!r} {verb[delete]} version {version}.", as_json=json)


class _AdoptFlags(EmbedFlags):
    out: Annotated[Path, Parameter(parse=False)] = Path()


@cache.command
def adopt(
    dir: Dir,
    /,
    *,
    settings: Annotated[_AdoptFlags, FLAGS],
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> None:
    """Take over a folder of index.json and bare shards, without encoding it again.

    Give the flags that `tensorkiln embed` will get. A dry run checks the lengths alone.
    """
    from tensorkiln.store.adopt import adopt
    from tensorkiln.text.pipeline import PROMPTS

    done = adopt(PROMPTS, settings.model_copy(update={"out": dir}), dry_run=dry_run)
    verb = "would adopt at most" if dry_run else "adopted"
    lines = [
        f"{dir}: {verb} {done.adopted:,} of {done.rows:,} ids, in {counted(done.shards, 'shards')}."
    ]
    if done.worst_error is not None:
        lines.append(f"Their samples are within {done.worst_error:.2%} of the model's tensors.")
    if done.failed:
        lines.append(listing("Failed:", [f"{id!r}: {why}" for id, why in done.failed.items()]))
    if done.queued and not dry_run:
        lines.append(
            f"{done.queued:,} are queued. Run `tensorkiln embed` with the same flags to encode "
            "them and publish; until then index.json stays as it was."
        )
    caveat = "This cannot prove that no prompt was edited in a way that kept its token count."
    result = asdict(done) | {"dry_run": dry_run, "caveat": caveat}
    show(result, "\n".join([*lines, caveat]), as_json=json)


def _existing(dir: Path) -> Folder:
    from tensorkiln.store.recovery import require_cache

    require_cache(Folder(dir))
    return Folder(dir)


def _version_line(version: dict[str, Any]) -> str:
    facts = [counted(version["rows"], "ids"), *(f"tag {name!r}" for name in version["tags"])]
    if version["current"]:
        facts.append("current")
    elif version["replaced_at"]:
        facts.append(f"replaced {datetime.fromtimestamp(version['replaced_at']):%Y-%m-%d %H:%M}")
    return f"  {version['version']}: {', '.join(facts)}"
