"""The `cache` commands that only look: `info`, `ls` and `diff`."""

from datetime import datetime
from itertools import islice
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from tensorkiln.cli.cache import sets
from tensorkiln.cli.cache.opening import existing
from tensorkiln.cli.shared.output import Dir, JsonFlag, show
from tensorkiln.core.progress import log
from tensorkiln.core.wording import counted, listing, readable_bytes, some
from tensorkiln.store.format.catalogue import Catalogue


def info(dir: Dir, /, *, json: JsonFlag = False) -> None:
    """Show the recipe, versions, counts, and live and dead bytes."""
    from tensorkiln.store.upkeep.summary import summarise

    if sets.is_set(dir):
        sets.info(dir, as_json=json)
        return
    facts = summarise(existing(dir, dry=True))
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


def _version(dir: Path, name: str | None) -> Catalogue:
    from tensorkiln.store.format.tags import find_version
    from tensorkiln.store.format.versions import open_version
    from tensorkiln.store.write.recovery import required_version

    folder = existing(dir, dry=True)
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
