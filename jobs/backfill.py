"""Running a group's plan, and the runs that it lists, here and now, with no daemon."""

import logging
import os
import signal
import socket
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from tensorkiln.assets.group import Group
from tensorkiln.assets.runs import PLAN_TAG, REBUILD_TAG, Run
from tensorkiln.core.background import in_thread
from tensorkiln.core.errors import KilnError, explained_os_errors
from tensorkiln.core.progress import forwarding_log, log
from tensorkiln.core.settings import with_key_hint
from tensorkiln.resources import lease

# The run's log keeps everything; the terminal gets our own lines.
_SILENT = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
_INTERRUPTIONS = {"DagsterExecutionInterruptedError", "KeyboardInterrupt"}
_POLL_SECONDS = 1


@dataclass
class BackfillResult:
    runs: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    counts: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def backfill(
    definitions: dg.Definitions,
    instance: dg.DagsterInstance,
    group: Group[Any],
    *,
    partitions: tuple[str, str] | None,
    rebuild: bool,
) -> BackfillResult:
    outcome = BackfillResult(counts={group.verb: 0})

    def collect(level: int, text: str) -> None:
        if level == logging.WARNING and text not in outcome.warnings:
            outcome.warnings.append(text)

    def execute(run: Run, tags: dict[str, str]) -> None:
        log.info("Running %s", run)
        outcome.runs.append(run_id := str(uuid.uuid4()))
        with _stoppable(instance, run_id, group.pool):
            # Not marked as public, but the public `get_job_def` warns, and says to call this.
            result = definitions.resolve_job_def(run.job).execute_in_process(
                _SILENT, instance, raise_on_error=False, run_id=run_id, tags=run.tags | tags
            )
        # Here and in `_failure`: an event's payload has no public accessor.
        for event in (one for one in result.all_events if one.is_step_materialization):
            flag = event.materialization.metadata.get(f"{group.verb}_now")
            outcome.counts[group.verb] += bool(flag and flag.value)
        if not result.dagster_run.is_success:
            outcome.errors.append(_failure(result.all_events))

    if awaited := group.project.lineage.waits_for(group.name):
        outcome.errors += [f"waits for {one.name}: it needs {one}." for one in awaited]
        return outcome
    with forwarding_log(collect), ExitStack() as early:
        with _reported(outcome, group):
            counts = group.counting()
            early.enter_context(group.starting_early(rebuild=rebuild))
            execute(Run(f"{group.name}_plan"), {REBUILD_TAG: "true"} if rebuild else {})
        if outcome.errors:
            return outcome
        runs = group.runs_between(instance, *partitions) if partitions else group.to_do(instance)
        with _reported(outcome, group):
            for run in runs or ():
                if group.pool:
                    lease.wait_for_slot(instance, lease.folder_of(group.project), group.pool)
                execute(run, {} if partitions else {PLAN_TAG: outcome.runs[0]})
            outcome.counts |= counts()
            for warning in (one for one in group.warnings() if one not in outcome.warnings):
                log.warning("%s", warning)
    return outcome


@contextmanager
def _reported(outcome: BackfillResult, group: Group[Any]) -> Iterator[None]:
    try:
        with explained_os_errors():
            yield
    except KilnError as error:
        outcome.errors.append(with_key_hint(str(error), group.settings))


@contextmanager
def _stoppable(instance: dg.DagsterInstance, run_id: str, pool: str | None) -> Iterator[None]:
    """Makes up for two things that Dagster leaves undone in a run that it did not launch.

    Terminate in the UI only marks the run. And Ctrl-C is put off until a step runs, so a run that
    waits for a pool has to be broken off with a signal that Dagster leaves to us.
    """

    def watch(ended: threading.Event) -> None:
        stopping = False
        while not ended.wait(_POLL_SECONDS):
            with suppress(BlockingIOError):
                stopping |= bool({signal.SIGINT, signal.SIGTERM} & set(signals.recv(256)))
            run = instance.get_run_by_id(run_id)
            if stopping and pool and run_id in lease.pool_runs(instance, pool)[1]:
                os.kill(os.getpid(), signal.SIGUSR1)
            elif not stopping and run and run.status == dg.DagsterRunStatus.CANCELING:
                os.kill(os.getpid(), signal.SIGINT)

    with ExitStack() as undo:
        pair = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        signals, wakeup = map(undo.enter_context, pair)
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup.fileno()))
        # Dagster leaves SIGTERM with SIGINT's handler, which a shell's background job ignores.
        for number in (signal.SIGTERM, signal.SIGUSR1):
            undo.callback(signal.signal, number, signal.getsignal(number))
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        with in_thread(watch):
            yield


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
