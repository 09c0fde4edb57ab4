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
    pipeline: Pipeline, settings: CacheSettings, *, rebuild: bool, dry_run: bool, as_json: bool
) -> None:
    from tensorkiln.store.update import update

    if result := update(pipeline, settings, rebuild=rebuild, dry_run=dry_run):
        show(result, f"{settings.out}: {_summary(result, pipeline.noun)}", as_json=as_json)


def _summary(result: dict[str, Any], noun: str) -> str:
    changes = ", ".join(f"{result[name]:,} {name}" for name in ("added", "changed", "removed"))
    work = f"{result['encoded']:,} ({result['tokens']:,} tokens)"
    size = f"{counted(result['shards'], 'shards')} of {readable_bytes(result['bytes'])} in all"
    if result["dry_run"]:
        return f"{result[noun]:,} {noun} ({changes}).\nWould encode {work} and write {size}."
    done = f"Encoded {work} and wrote {size}" if result["shards"] else "Nothing to encode"
    return (
        f"{result[noun]:,} {noun} ({changes}), version {result['version']}.\n"
        f"{done}; took {result['seconds']:.1f} s."
    )
