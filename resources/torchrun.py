"""Launching the store's worker through Dagster Pipes: under torchrun, unless one will do."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self, cast

import dagster as dg
from pydantic import Field

from tensorkiln.core.background import child_process
from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log
from tensorkiln.core.ranks import usable_cores
from tensorkiln.project.schema import Compute
from tensorkiln.resources.lease import RunLease
from tensorkiln.resources.messages import MessageFile
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.settings import CacheSettings
from tensorkiln.store.write.plan import pending_units, required_plan
from tensorkiln.worker import OUTPUT, WorkOrder, failure_of, read_notes, write_order

KEY = "tensorkiln_launcher"
STOP_SECONDS = 40  # torchrun itself gives its ranks 30
_POLL_SECONDS = 1
# torch's TCP store listens on every interface, whatever host it is given. So ranks meet in a file.
_WITHOUT_TCP_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
_WORKER = ("-m", "tensorkiln.worker")
_early: list[tuple[ExitStack, subprocess.Popen[bytes]]] = []
"""A worker that waits for its order, and what stops it."""


@dataclass(frozen=True)
class Launch:
    """One build, wherever it runs."""

    name: str
    folder: Path
    """Has the order, and gets the ranks' notes."""
    on_cpu: bool
    variables: Mapping[str, str]
    """What the ranks need in their environment."""
    missing: Callable[[], set[int]]
    tp_size: int = 1
    """The GPUs that each rank takes."""

    @property
    def output(self) -> Path:
        """torchrun's own report of a failure is a traceback that says little, so it goes here."""
        return self.folder / OUTPUT


class Torchrun(dg.ConfigurableResource["Torchrun"]):
    """Builds a cache's units in processes of their own, one for each GPU."""

    processes: int | None = Field(None, description="Default: GPUs / tp_size, and 1 on a CPU.")
    devices: list[int] | None = Field(None, description="The GPUs to use. Default: all.")
    restarts: int = Field(0, description="How often to start again after a rank dies.")
    python: str | None = Field(None, description="Another interpreter that has tensorkiln.")

    @classmethod
    def of(cls, compute: Compute) -> Self:
        return cls(
            processes=None if compute.processes == "auto" else compute.processes,
            devices=compute.devices,
            restarts=compute.restarts,
            python=str(compute.python) if compute.python else None,
        )

    def build(
        self,
        context: dg.AssetExecutionContext,
        lease: RunLease,
        pipeline: Pipeline,
        settings: CacheSettings,
        units: list[int],
    ) -> Iterator[None]:
        """Yields now and then until the units are built. Raises the error of a rank that fails."""
        if self.python and not shutil.which(self.python):
            raise InputError(f"compute.python: {self.python} is not a program. Check the path.")
        folder, cache = Path(tempfile.mkdtemp(dir=lease.scratch)), Folder(settings.out)
        chosen = settings.model_dump(mode="json", exclude_unset=True)
        write_order(folder, WorkOrder(pipeline.name, chosen, units, str(lease.lock)))

        def missing() -> set[int]:
            return set(pending_units(cache, required_plan(cache))).intersection(units)

        injector = dg.PipesFileContextInjector(str(folder / "context"))
        with dg.open_pipes_session(context, injector, MessageFile(folder / "messages")) as session:
            variables = {**session.get_bootstrap_env_vars(), **_WITHOUT_TCP_STORE}
            name = context.run.run_id[:8]
            on_cpu, tp_size = settings.device == "cpu", getattr(settings, "tp_size", 1)
            launch = Launch(name, folder, on_cpu, variables, missing, tp_size)
            ending = yield from self._launch(launch)
        # The files decide: a launch can end well without the work, or badly after it.
        if missing():
            output = launch.output.read_text(errors="replace") if launch.output.exists() else ""
            raise failure_of(folder, ending, output)
        for note in read_notes(folder, "failed"):
            log.warning("The others took over from rank %s: %s", note["rank"], note["message"])

    @contextmanager
    def starting_early(self, module: str, *, on_cpu: bool) -> Iterator[None]:
        """A lone worker imports `module` now, beside the plan, for this process's next build."""
        with ExitStack() as stop:
            if not (self.python or self.restarts or self._processes(on_cpu, 1) > 1):
                folder = Path(stop.enter_context(tempfile.TemporaryDirectory()))
                command = [sys.executable, *_WORKER, "--wait", module]
                worker = self._start(command, folder, self._environment(1), subprocess.PIPE)
                process = stop.enter_context(worker)
                _early.append((stop, process))
                stop.enter_context(cast("IO[bytes]", process.stdin))
                stop.callback(_early.clear)
            yield

    def _launch(self, launch: Launch) -> Generator[None, None, str]:
        """Run the ranks, and say how that ended. An interruption stops them."""
        processes = self._processes(launch.on_cpu, launch.tp_size)
        alone = processes == 1 and not self.restarts  # torchrun would only import torch once more
        with ExitStack() as stop:
            if not (process := _hand_to_early_worker(launch, stop)):
                lone = [self.python or sys.executable, *_WORKER, str(launch.folder)]
                command = lone if alone else self._command(launch, processes)
                environment = self._environment(processes) | dict(launch.variables)
                process = stop.enter_context(self._start(command, launch.folder, environment))
            while process.poll() is None:
                yield
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
        return f"{'The worker' if alone else 'torchrun'} ended with status {process.returncode}."

    def _processes(self, on_cpu: bool, tp_size: int) -> int:
        return self.processes or (0 if on_cpu else self._gpus() // tp_size) or 1

    @staticmethod
    def _start(
        command: list[str], folder: Path, environment: dict[str, str], stdin: int | None = None
    ) -> AbstractContextManager[subprocess.Popen[bytes]]:
        return child_process(
            command,
            folder / OUTPUT,
            stop_signal=signal.SIGTERM,
            stop_seconds=STOP_SECONDS,
            env=environment,
            cwd=folder,
            stdin=stdin,
            bufsize=0,
            start_new_session=True,  # else a logout would stop it, even under nohup
        )

    def _command(self, launch: Launch, processes: int) -> list[str]:
        return [
            *(self.python or sys.executable, "-m", "torch.distributed.run"),
            *("--nnodes=1", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file"),
            *(f"--nproc-per-node={processes}", f"--max-restarts={self.restarts}"),
            *(*_WORKER, str(launch.folder)),
        ]

    def _gpus(self) -> int:
        if self.devices:
            return len(self.devices)
        if not shutil.which("nvidia-smi"):
            return 0
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return len([name for name in visible.split(",") if name.strip() not in ("", "-1")])
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
        return sum(line.startswith("GPU ") for line in listed.stdout.splitlines())

    def _environment(self, processes: int) -> dict[str, str]:
        environment = dict(os.environ)
        if processes > 1:  # torchrun would give each rank a single thread
            environment.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // processes)))
        if self.devices:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, self.devices))
        return environment


def _hand_to_early_worker(launch: Launch, stop: ExitStack) -> subprocess.Popen[bytes] | None:
    if not _early:
        return None
    own, process = _early.pop()
    stop.push(own.pop_all())
    with suppress(BrokenPipeError), cast("IO[bytes]", process.stdin) as pipe:  # it may have died
        pipe.write(json.dumps([str(launch.folder), dict(launch.variables)]).encode())
        return process
    return None
