"""Knowing that a run's process is alive, and tidying up after one that was killed.

Dagster leaves a killed run `STARTED` and its pool slot taken, for ever where there is no daemon.
So each run holds a lock on a file, and whoever finds such a lock free ends that run.
"""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Self

import dagster as dg
from pydantic import PrivateAttr

from tensorkiln.core.background import in_thread
from tensorkiln.core.files.atomic import remove, temporary_path
from tensorkiln.core.files.locks import opened_lock, try_lock
from tensorkiln.core.progress import log
from tensorkiln.project.file import Project

KEY = "tensorkiln_lease"
_LOCK = "alive"
_SWEEP_SECONDS = 5


class RunLease(dg.ConfigurableResource["RunLease"]):
    """A scratch folder that lasts as long as the run's process, and a lock that shows it."""

    folder: str
    _scratch: Path = PrivateAttr()

    @property
    def scratch(self) -> Path:
        return self._scratch

    @property
    def lock(self) -> Path:
        return self._scratch / _LOCK

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[Self]:
        folder, instance = Path(self.folder), context.instance
        self._scratch = folder / f"{context.run.run_id if context.run else ''}_{uuid.uuid4().hex}"

        def sweep(ended: threading.Event) -> None:
            # The run that this one waits for may be killed at any time.
            while instance:
                end_killed_runs(instance, folder)
                if ended.wait(_SWEEP_SECONDS):
                    return

        unlisted = temporary_path(folder)
        with opened_lock(unlisted / _LOCK) as descriptor:
            try_lock(descriptor)
            unlisted.rename(self._scratch)
            try:
                with in_thread(sweep):
                    yield self
            finally:
                remove(self._scratch)


def folder_of(project: Project) -> Path:
    return project.state / "runs"


def end_killed_runs(instance: dg.DagsterInstance, folder: Path) -> None:
    for path in folder.glob(f"[!.]*/{_LOCK}"):
        with suppress(FileNotFoundError), path.open("r+b") as lock:
            if not try_lock(lock.fileno()) or not os.path.exists(path):
                continue
            run = instance.get_run_by_id(path.parent.name.partition("_")[0])
            # Private, as Dagster has no public call for either. Its monitor makes the same two,
            # but needs a daemon, and cannot tell that a local run's process is dead.
            if run and not run.is_finished:
                instance.report_run_failed(run, "The run's process was killed.")
            if run and instance.event_log_storage.supports_global_concurrency_limits:
                instance.event_log_storage.free_concurrency_slots_for_run(run.run_id)
            remove(path.parent)


def wait_for_slot(instance: dg.DagsterInstance, folder: Path, pool: str) -> None:
    """Dagster's own wait, in a run's process, keeps a core busy."""
    for look in count():
        end_killed_runs(instance, folder)
        if not (holders := pool_runs(instance, pool)[0]):
            return
        if look == 0:
            runs = ", ".join(sorted(run[:8] for run in holders))
            log.info("Waiting for the pool %s, held by the run %s", pool, runs)
        time.sleep(1)


def pool_runs(instance: dg.DagsterInstance, pool: str) -> tuple[set[str], set[str]]:
    """Of a full pool: the runs that hold it, and those that wait for it."""
    storage = instance.event_log_storage  # private: Dagster has no public way to look at a pool
    slots = (
        storage.get_concurrency_info(pool) if storage.supports_global_concurrency_limits else None
    )
    if slots and 0 < slots.slot_count <= slots.active_slot_count:
        return slots.active_run_ids, slots.pending_run_ids
    return set(), set()
