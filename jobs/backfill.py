"""Running a workflow's sequence here and now, with no daemon."""

import os
import signal
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from tensorkiln.core.background import in_thread
from tensorkiln.core.progress import log
from tensorkiln.jobs.workflow import REBUILD, Run, Workflow
from tensorkiln.project.file import Project
from tensorkiln.project.home import dagster_home
from tensorkiln.resources import lease

# The run's log keeps everything; the terminal gets our own lines.
_SILENT = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
_INTERRUPTIONS = {"DagsterExecutionInterruptedError", "KeyboardInterrupt"}
_POLL_SECONDS = 2


@dataclass
class Outcome:
    runs: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    counts: dict[str, Any] = field(default_factory=dict)


def open_instance(project: Project) -> dg.DagsterInstance:
    """Dagster takes an instance's folder only from the environment."""
    unset = not os.environ.get("DAGSTER_HOME")
    os.environ["DAGSTER_HOME"] = str(dagster_home(project))
    try:
        return dg.DagsterInstance.get()
    finally:
        if unset:
            del os.environ["DAGSTER_HOME"]


def backfill(
    project: Project,
    definitions: dg.Definitions,
    instance: dg.DagsterInstance,
    workflow: Workflow,
    *,
    partitions: tuple[str, str] | None,
    rebuild: bool,
) -> Outcome:
    outcome = Outcome(counts={workflow.verb: 0})

    def execute(run: Run) -> None:
        log.info("Running %s", run)
        run_id = str(uuid.uuid4())
        with _keeping_sigterm(), _terminable(instance, run_id):
            result = definitions.resolve_job_def(run.job).execute_in_process(
                _SILENT, instance, raise_on_error=False, run_id=run_id, tags=run.tags
            )
        outcome.runs.append(run_id)
        if result.dagster_run.is_success:
            outcome.counts[workflow.verb] += run.work
        else:
            outcome.errors.append(_failure(result.all_events))

    execute(workflow.plan(REBUILD if rebuild else {}))
    if outcome.errors:
        return outcome
    counts = workflow.counting()
    for run in (
        workflow.chosen(instance, *partitions) if partitions else workflow.remaining(instance)
    ):
        if workflow.pool:
            lease.wait_for_slot(instance, lease.folder_of(project), workflow.pool)
        execute(run)
    outcome.counts |= counts()
    return outcome


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Dagster leaves it with SIGINT's handler, and in a shell's background job that ignores it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


def _terminable(instance: dg.DagsterInstance, run_id: str) -> AbstractContextManager[None]:
    """Terminate in the UI only marks a run that Dagster did not launch. Take that as Ctrl-C."""

    def watch(ended: threading.Event) -> None:
        while not ended.wait(_POLL_SECONDS):
            run = instance.get_run_by_id(run_id)
            if run and run.status == dg.DagsterRunStatus.CANCELING:
                os.kill(os.getpid(), signal.SIGINT)
                return

    return in_thread(watch)


def _failure(events: Sequence[dg.DagsterEvent]) -> str:
    """What failed: steps, or else something around them, such as a resource."""
    told, others = [], []
    for event in events:
        error = getattr(event.event_specific_data, "error", None)
        while error:
            if error.cls_name in _INTERRUPTIONS:
                raise KeyboardInterrupt
            if not error.cause:
                others.append(error.message.strip())
            error = error.cause
        if failure := getattr(event.event_specific_data, "user_failure_data", None):
            told.append(failure.description)
    if not others:  # the run was cancelled between two steps
        raise KeyboardInterrupt
    return "\n".join(told or others[:1])
