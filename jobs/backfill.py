"""Running a workflow's sequence here and now, with no daemon."""

from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from tensorkiln.core.progress import log
from tensorkiln.jobs.workflow import REBUILD, Run, Workflow

# The run's log keeps everything; the terminal gets our own lines.
_SILENT = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


@dataclass
class Outcome:
    runs: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    counts: dict[str, Any] = field(default_factory=dict)


def backfill(
    definitions: dg.Definitions,
    instance: dg.DagsterInstance,
    workflow: Workflow,
    *,
    partitions: tuple[str, str] | None,
    rebuild: bool,
) -> Outcome:
    outcome = Outcome()

    def execute(run: Run) -> None:
        log.info("Running %s", run.job)
        result = definitions.resolve_job_def(run.job).execute_in_process(
            _SILENT, instance, raise_on_error=False, tags=run.tags
        )
        outcome.runs.append(result.run_id)
        if not result.success:
            outcome.errors.append(_failure(result))

    execute(workflow.plan(REBUILD if rebuild else {}))
    if outcome.errors:
        return outcome
    counts = workflow.counting()
    for run in (
        workflow.chosen(instance, *partitions) if partitions else workflow.remaining(instance)
    ):
        execute(run)
    outcome.counts = counts()
    return outcome


def _failure(result: dg.ExecuteInProcessResult) -> str:
    messages = []
    for event in result.get_step_failure_events():
        failure = event.step_failure_data
        if failure.error and failure.error.cls_name == "DagsterExecutionInterruptedError":
            raise KeyboardInterrupt
        told = failure.user_failure_data
        messages.append(
            told.description if told and told.description else failure.error_display_string
        )
    if not messages:  # no step failed: the run was interrupted between two
        raise KeyboardInterrupt
    return "\n".join(messages)
