"""What the commands that update an embedding cache share."""

from typing import Annotated, Any

from cyclopts import Parameter

from tensorkiln.cli.output import show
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
        show(result, f"{settings.out}: {_summary(result, pipeline.noun, note)}", as_json=as_json)


def _summary(result: dict[str, Any], noun: str, note: str) -> str:
    dry_run = result["dry_run"]
    changes = ", ".join(f"{result[name]:,} {name}" for name in ("added", "changed", "removed"))
    version = "" if dry_run else f", version {result['version']}"
    lines = [f"{counted(result[noun], noun)}{note} ({changes}){version}."]
    if kept := result.get("kept"):
        lines.append(f"Kept {counted(kept, 'ids')} that these sources lack; --prune removes them.")
    work = f"{counted(result['encoded'], noun)} ({counted(result['tokens'], 'tokens')})"
    size = f"{counted(result['shards'], 'shards')} ({readable_bytes(result['bytes'])})"
    if not result["shards"]:
        lines.append("Nothing to encode.")
    elif dry_run:
        lines.append(f"Would encode {work} and write {size}.")
    else:
        lines.append(f"Encoded {work} and wrote {size} in {result['seconds']:.1f} s.")
    return "\n".join(lines)
