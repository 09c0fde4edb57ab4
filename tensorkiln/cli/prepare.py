from typing import Annotated

from tensorkiln.cli.shared.embedding import RebuildFlag, aligned
from tensorkiln.cli.shared.output import FLAGS, DryRunFlag, JsonFlag, show
from tensorkiln.core.wording import counted, readable_bytes
from tensorkiln.training.settings import PrepareSettings


def prepare(
    *,
    settings: Annotated[PrepareSettings, FLAGS],
    rebuild: RebuildFlag = False,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> None:
    """Build every cache that a pipeline needs for these pictures, and publish them as one set."""
    from tensorkiln.training.prepare import prepare

    if not (result := prepare(settings, rebuild=rebuild, dry_run=dry_run)):
        return
    version = "" if dry_run else f", version {result['version']}"
    lines = [f"{settings.out}: {counted(result['samples'], 'samples')}{version}."]
    if result["removed"]:
        verb = "would remove" if dry_run else "removed"
        lines.append(f"  {verb} {counted(result['removed'], 'samples')}")
    for name, counts in result["caches"].items():
        verb = "would encode" if dry_run else "encoded"
        work = f"{verb} {counts['encoded']:,} ({readable_bytes(counts['bytes'])})"
        lines.append(f"  {name}: {work if counts['shards'] else 'nothing to encode'}")
    if buckets := result.pop("summary", None):
        lines += ["", *aligned(buckets.table), "", *buckets.sentences]
    show(result, "\n".join(lines), as_json=json)
