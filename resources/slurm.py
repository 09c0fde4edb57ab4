"""Launching the store's worker as a Slurm job, from a machine that shares the project's folder.

Each node runs a torchrun of its own. Ranks need only the folder, so there is no rendezvous between
nodes to set up, and none to lose.
"""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Generator, Iterator
from typing import Self

from pydantic import Field

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.progress import log
from tensorkiln.core.wording import counted
from tensorkiln.project.schema import Compute
from tensorkiln.resources.torchrun import STOP_SECONDS, Launch, Torchrun
from tensorkiln.worker import remove_notes

_CUT_SHORT = {"PREEMPTED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL"}
_FORGOTTEN = "FORGOTTEN"  # not one of Slurm's: it lists a job for only minutes after its end
_ENDED = {*_CUT_SHORT, _FORGOTTEN, "COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", "DEADLINE"}
_UNREACHABLE = "UNREACHABLE"
_CORES_A_GPU = 4
_POLL_SECONDS = 0.5, 30  # from the first look to the looks at an old job
_CLIENT_VARIABLES = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"}


class Slurm(Torchrun):
    """Builds a cache's units in a Slurm job, and in another if that one is cut short."""

    nodes: int = Field(1, description="How many nodes to ask for.")
    gpus_per_node: int = Field(0, description="The GPUs to ask for on each node.")
    partition: str | None = Field(None, description="Default: the cluster's.")
    time: str | None = Field(None, description="A job's time limit, as sbatch takes it.")
    sbatch_flags: list[str] = Field([], description="More flags. They override ours.")

    @classmethod
    def of(cls, compute: Compute) -> Self:
        own = compute.model_dump(include=cls.model_fields.keys() - Torchrun.model_fields.keys())
        return cls(**Torchrun.of(compute).model_dump(), **own)

    def _launch(self, launch: Launch) -> Generator[None, None, str]:
        if not shutil.which("sbatch"):
            raise InputError(
                "compute.launcher is slurm, but this machine has no sbatch. Run on a machine "
                "that can submit jobs, or set it to local."
            )
        if os.environ.get("SBATCH_CLUSTERS"):
            raise InputError("squeue does not follow SBATCH_CLUSTERS. Set SLURM_CLUSTERS instead.")
        while True:
            before = len(launch.missing())
            job = self._submit(launch)
            state = yield from _follow(job)
            ending = f"Slurm job {job} ended as {state}."
            if state == "CANCELLED" and launch.missing():
                # Somebody's decision, so no sensor should try again.
                raise InputError(f"{ending} Finished shards are kept: run again to build the rest.")
            if state == "FAILED" and not launch.output.exists():
                raise InputError(
                    f"{ending} It wrote nothing to {launch.folder}. Keep the project in a folder "
                    "that every node has under the same path."
                )
            left = len(launch.missing())
            # Slurm may have forgotten a job that was cut short before our next look.
            if not left or not (state in _CUT_SHORT or (state == _FORGOTTEN and left < before)):
                return ending
            if state == "TIMEOUT" and left == before:
                raise InputError(f"{ending} It finished no shard, so raise compute.time.")
            log.warning("%s Submitting another for the %s left.", ending, counted(left, "shards"))
            remove_notes(launch.folder)

    def _submit(self, launch: Launch) -> str:
        processes = self.processes or self.gpus_per_node // launch.tp_size or 1
        script = launch.folder / "job.sh"
        script.write_text(_script(self._command(launch, processes), processes))
        optional = {
            "partition": self.partition,
            "time": self.time,
            "gres": self.gpus_per_node and f"gpu:{self.gpus_per_node}",
        }
        flags = [
            f"--job-name=tensorkiln-{launch.name}",
            f"--nodes={self.nodes}",
            f"--cpus-per-task={_CORES_A_GPU * self.gpus_per_node or processes}",
            *(f"--{name}={value}" for name, value in optional.items() if value),
            *self.sbatch_flags,
            *("--ntasks-per-node=1", "--no-kill", "--export=ALL", "--open-mode=append"),
            f"--chdir={launch.folder}",
            "--output=" + str(launch.output).replace("%", "%%"),
        ]
        answer = _call("sbatch", "--parsable", *flags, str(script), **launch.variables)
        # A site's submit filter may print before the job's number.
        number = re.search(r"^(\d+)(;.*)?$", answer.stdout, re.MULTILINE)
        if answer.returncode or not number:
            raise KilnError(
                f"Slurm did not take the job. Check compute in the project file.\n"
                f"{answer.stderr.strip()}"
            )
        return number[1]


def _script(torchrun: list[str], processes: int) -> str:
    """A node that fails stops no other: they take over its units."""
    return f"""#!/bin/sh
cores=${{SLURM_CPUS_PER_TASK:-1}}
export OMP_NUM_THREADS=$((cores > {processes} ? cores / {processes} : 1))
exec srun --cpus-per-task="$cores" --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0 \\
  sh -c 'TENSORKILN_NODE=$SLURM_PROCID/$SLURM_NTASKS exec "$@"' sh {shlex.join(torchrun)}
"""


def _follow(job: str) -> Generator[None, None, str]:
    """The state that the job ends in. Any other way out of here cancels it."""
    try:
        shown = None
        for state, detail in _looks(job):
            if state in _ENDED:
                break
            if (state, detail) != shown:
                log.info("Slurm job %s is %s%s", job, state.lower(), detail and f": {detail}")
                shown = state, detail
            yield
    except BaseException:
        _cancel(job)
        raise
    return state


def _cancel(job: str) -> None:
    """Waits, since the cache's lock must outlast the job's ranks."""
    answer = _call("scancel", job)
    if answer.returncode:
        log.warning("Slurm job %s was not cancelled: %s", job, answer.stderr.strip())
        return
    log.info("Cancelled Slurm job %s", job)
    deadline = time.monotonic() + STOP_SECONDS
    for state, _ in _looks(job):
        if state in _ENDED or time.monotonic() > deadline:
            return


def _looks(job: str) -> Iterator[tuple[str, str]]:
    """The job's state, with its nodes or its reason to wait. Ever more rarely, to spare Slurm."""
    started, (shortest, longest) = time.monotonic(), _POLL_SECONDS
    while True:
        answer = _call("squeue", f"--jobs={job}", "--states=all", "--noheader", "--format=%T %R")
        lines = [line for line in answer.stdout.splitlines() if not line.startswith("CLUSTER:")]
        state, _, detail = "".join(lines[:1]).strip().partition(" ")
        if answer.returncode and "Invalid job id" not in answer.stderr:
            state, detail = _UNREACHABLE, answer.stderr.strip()  # the job itself runs on
        yield state or _FORGOTTEN, detail.strip("()").removeprefix("None")
        time.sleep(min(max(shortest, (time.monotonic() - started) / 20), longest))


def _call(*command: str, **variables: str) -> subprocess.CompletedProcess[str]:
    environment = {name: one for name, one in os.environ.items() if not _misleads_slurm(name)}
    return subprocess.run(
        command, env=environment | variables, capture_output=True, errors="replace", check=False
    )


def _misleads_slurm(variable: str) -> bool:
    """Filters could hide our job, and Dagster itself may run in a job, with that job's shape."""
    inherited = "SLURM_JOB_ID" in os.environ and variable.startswith(("SLURM_", "SRUN_"))
    return (
        variable.startswith(("SQUEUE_", "SCANCEL_"))
        or variable == "CUDA_VISIBLE_DEVICES"
        or (inherited and variable not in _CLIENT_VARIABLES)
    )
