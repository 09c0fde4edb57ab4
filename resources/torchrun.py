"""Launching the store's worker under torchrun, through Dagster Pipes."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import dagster as dg
from pydantic import Field

from tensorkiln.core.background import child_process
from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log
from tensorkiln.core.ranks import usable_cores
from tensorkiln.project.schema import Compute
from tensorkiln.resources.lease import RunLease
from tensorkiln.resources.messages import MessageFile
from tensorkiln.store.folder import Folder
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.plan import pending_units, required_plan
from tensorkiln.store.settings import CacheSettings
from tensorkiln.worker import Order, failure_of, read_notes, write_order

KEY = "tensorkiln_launcher"
STOP_SECONDS = 40  # torchrun itself gives its ranks 30
# torch's TCP store listens on every interface, whatever host it is given. So ranks meet in a file.
_WITHOUT_TCP_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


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
        return self.folder / "output"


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
    ) -> None:
        """Return when the units are built; else raise the error of the rank that failed."""
        if self.python and not shutil.which(self.python):
            raise InputError(f"compute.python: {self.python} is not a program. Check the path.")
        folder, cache = Path(tempfile.mkdtemp(dir=lease.scratch)), Folder(settings.out)
        chosen = settings.model_dump(mode="json", exclude_unset=True)
        write_order(folder, Order(pipeline.name, chosen, units, str(lease.lock)))

        def missing() -> set[int]:
            list(cache.work.glob("*"))  # else NFS may still hold that a new receipt is absent
            return set(pending_units(cache, required_plan(cache))).intersection(units)

        injector = dg.PipesFileContextInjector(str(folder / "context"))
        with dg.open_pipes_session(context, injector, MessageFile(folder / "messages")) as session:
            variables = {**session.get_bootstrap_env_vars(), **_WITHOUT_TCP_STORE}
            name = context.run.run_id[:8]
            on_cpu, tp_size = settings.device == "cpu", getattr(settings, "tp_size", 1)
            launch = Launch(name, folder, on_cpu, variables, missing, tp_size)
            ending = self._launch(launch)
        # The files decide: a launch can end well without the work, or badly after it.
        if missing():
            output = launch.output.read_text(errors="replace") if launch.output.exists() else ""
            raise failure_of(folder, ending, output)
        for note in read_notes(folder, "failed"):
            log.warning("The others took over from rank %s: %s", note["rank"], note["message"])

    def _launch(self, launch: Launch) -> str:
        """Run the ranks, and say how that ended. An interruption stops them."""
        processes = self.processes or (0 if launch.on_cpu else self._gpus() // launch.tp_size) or 1
        with child_process(
            self._command(launch, processes),
            launch.output,
            stop_signal=signal.SIGTERM,
            stop_seconds=STOP_SECONDS,
            env=self._environment(processes) | dict(launch.variables),
            cwd=launch.folder,
            start_new_session=True,  # else a logout would stop torchrun, even under nohup
        ) as process:
            return f"torchrun ended with status {process.wait()}."

    def _command(self, launch: Launch, processes: int) -> list[str]:
        return [
            *(self.python or sys.executable, "-m", "torch.distributed.run"),
            *("--nnodes=1", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file"),
            *(f"--nproc-per-node={processes}", f"--max-restarts={self.restarts}"),
            *("-m", "tensorkiln.worker", str(launch.folder)),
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
