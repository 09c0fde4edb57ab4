import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tensorkiln.cli.shared.embedding import RebuildFlag
from tensorkiln.cli.shared.output import DryRunFlag, JsonFlag, show
from tensorkiln.cli.shared.projects import Names, ProjectFlag, named_groups, show_statuses
from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log

PartitionsFlag = Annotated[str | None, Parameter(help="Only the range FIRST...LAST, or one key.")]


def backfill(
    *names: Names,
    project: ProjectFlag = Path(),
    partitions: PartitionsFlag = None,
    rebuild: RebuildFlag = False,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> int:
    """Bring pipelines, and those that they need, up to date, with no daemon.

    The runs show in the UI.
    """
    from tensorkiln.assets.caches import CacheGroup
    from tensorkiln.assets.training_sets import SetGroup
    from tensorkiln.definitions import definitions_of
    from tensorkiln.jobs.backfill import backfill as run_group
    from tensorkiln.jobs.instance import open_instance
    from tensorkiln.project.file import load_project

    loaded = load_project(project)
    groups = named_groups(loaded, names)
    chosen = None if partitions is None else _range(partitions)
    if chosen and len(set(names) or groups) > 1:
        raise InputError("--partitions needs one pipeline. Name it.")
    if rebuild and not any(isinstance(group, CacheGroup | SetGroup) for group in groups):
        log.warning("--rebuild is not used: only an embedding cache needs it.")
    if dry_run:
        if chosen:
            raise InputError("--dry-run covers whole pipelines. Drop --partitions.")
        statuses = show_statuses(loaded, groups, as_json=json, dry_run=True)
        undecided = not rebuild and any(one.counts.get("needs_rebuild") for one in statuses)
        empty = any(one.counts.get("releases") == 0 for one in statuses)
        return int(undecided or empty or any(one.state == "blocked" for one in statuses))

    definitions, results, lines = definitions_of(loaded, groups), {}, []
    with open_instance(loaded) as instance:
        for group in groups:
            own = chosen if group is groups[-1] else None
            outcome = run_group(definitions, instance, group, partitions=own, rebuild=rebuild)
            for error in outcome.errors:
                print(f"error: {group.name}: {error}", file=sys.stderr)
            results[group.name] = {"success": not outcome.errors, **asdict(outcome)}
            verdict = "failed" if outcome.errors else "range built" if own else "fresh"
            if not outcome.errors:
                verdict += f" ({outcome.counts[group.verb]:,} {group.verb})"
            lines.append(f"{group.name}: {verdict}")
    success = all(result["success"] for result in results.values())
    show({"success": success, "pipelines": results}, "\n".join(lines), as_json=json)
    return int(not success)


def _range(partitions: str) -> tuple[str, str]:
    ends = partitions.split("...")
    if len(ends) > 2 or not all(ends):
        raise InputError(f"--partitions: {partitions!r} is neither one key nor FIRST...LAST.")
    return ends[0], ends[-1]
