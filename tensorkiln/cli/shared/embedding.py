"""What the commands that update an embedding cache share."""

from typing import Annotated, Any

from cyclopts import Parameter

from tensorkiln.cli.shared.output import show
from tensorkiln.core.wording import counted, readable_bytes
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.settings import CacheSettings

RebuildFlag = Annotated[
    bool, Parameter(help="Accept another model or recipe: build a new version beside the old.")
]


def update_cache(
    pipeline: Pipeline,
    settings: CacheSettings,
    *,
    rebuild: bool,
    dry_run: bool,
    as_json: bool,
    note: str = "",
) -> None:
    """`note` follows the count of rows."""
    from tensorkiln.store.update import update

    if result := update(pipeline, settings, rebuild=rebuild, dry_run=dry_run):
        groups = result.pop("summary", None)
        lines = [f"{settings.out}: {_summary(result, pipeline.noun, note)}"]
        if groups and groups.table:
            whole = f"The whole cache would take {readable_bytes(result['total_bytes'])}."
            lines += [whole, "", *aligned(groups.table), "", *groups.sentences]
        show(result, "\n".join(lines), as_json=as_json)


def aligned(records: list[dict[str, object]]) -> list[str]:
    rows = [list(records[0]), *([str(cell) for cell in one.values()] for one in records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def _summary(result: dict[str, Any], noun: str, note: str) -> str:
    dry_run, rows = result["dry_run"], result[noun]
    if "no_assistant" in result:
        noun, note = "conversations", ""
    changes = ", ".join(f"{result[name]:,} {name}" for name in ("added", "changed", "removed"))
    version = "" if dry_run else f", version {result['version']}"
    lines = [f"{counted(rows, noun)}{note} ({changes}){version}."]
    if "no_assistant" in result and (result["truncated"] or result["no_assistant"]):
        lines.append(
            f"Cut short: {result['truncated']:,}. "
            f"With no assistant token: {result['no_assistant']:,}."
        )
    if kept := result.get("kept"):
        how = "lack, or that were skipped" if result["skipped"] else "lack"
        pruning = "" if result["skipped"] else "; --prune removes them"
        lines.append(f"Kept {counted(kept, 'ids')} that these sources {how}{pruning}.")
    work = f"{counted(result['encoded'], noun)} ({counted(result['tokens'], 'tokens')})"
    size = f"{counted(result['shards'], 'shards')} ({readable_bytes(result['bytes'])})"
    if not result["shards"]:
        lines.append("Nothing to encode.")
    elif dry_run:
        lines.append(f"Would encode {work} and write {size}.")
    else:
        lines.append(f"Encoded {work} and wrote {size} in {result['seconds']:.1f} s.")
        if result["checked"]:
            lines.append(
                f"Held {counted(result['checked'], 'sampled rows')} against the plain pass."
            )
        elif result["encoded"]:
            plain = (result["encoder"] or {}).get("path") == "plain"
            why = ", since that pass made them all" if plain else ""
            lines.append(f"No row was held against the plain pass{why}.")
    return "\n".join(lines)
