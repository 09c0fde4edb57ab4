import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tensorkiln.cli.embedding import RebuildFlag
from tensorkiln.cli.output import DryRunFlag, JsonFlag, show
from tensorkiln.cli.projects import Names, ProjectFlag, named_workflows, show_statuses
from tensorkiln.core.errors import InputError

PartitionsFlag = Annotated[str | None, Parameter(help="Only the range FIRST...LAST, or one key.")]


def backfill(
    *names: Names,
    project: ProjectFlag = Path(),
    partitions: PartitionsFlag = None,
    rebuild: RebuildFlag = False,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> int:
    """Bring pipelines up to date, with no daemon. The runs show in the UI."""
    from tensorkiln.definitions import definitions_of
    from tensorkiln.jobs.backfill import backfill as run_workflow
    from tensorkiln.jobs.backfill import open_instance
    from tensorkiln.project.file import load_project

    loaded = load_project(project)
    workflows = named_workflows(loaded, names)
    if partitions and len(workflows) > 1:
        raise InputError("--partitions needs one pipeline. Name it.")
    if dry_run:
        if partitions:
            raise InputError("--dry-run covers whole pipelines. Drop --partitions.")
        statuses = show_statuses(loaded, workflows, as_json=json)
        undecided = not rebuild and any(one.counts.get("needs_rebuild") for one in statuses)
        return int(undecided or any(one.state == "blocked" for one in statuses))

    first, _, last = (partitions or "").partition("...")
    chosen = (first, last or first) if partitions else None
    definitions, results, lines = definitions_of(loaded, workflows), {}, []
    with open_instance(loaded) as instance:
        for workflow in workflows:
            outcome = run_workflow(
                loaded, definitions, instance, workflow, partitions=chosen, rebuild=rebuild
            )
            for error in outcome.errors:
                print(f"error: {workflow.name}: {error}", file=sys.stderr)
            results[workflow.name] = {"success": not outcome.errors, **asdict(outcome)}
            verdict = "failed" if outcome.errors else "range built" if chosen else "fresh"
            if not outcome.errors:
                verdict += f" ({outcome.counts[workflow.verb]:,} {workflow.verb})"
            lines.append(f"{workflow.name}: {verdict}")
    success = all(result["success"] for result in results.values())
    show({"success": success, "pipelines": results}, "\n".join(lines), as_json=json)
    return int(not success)
