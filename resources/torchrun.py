"""Launching the store's worker under torchrun, through Dagster Pipes."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Self

import dagster as dg
from pydantic import Field

from tensorkiln.core.errors import InputError
from tensorkiln.project.schema import Compute
from tensorkiln.resources.lease import RunLease
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.settings import CacheSettings
from tensorkiln.worker import Order, failure_of, write_order

KEY = "tensorkiln_torchrun"
_STOP_SECONDS = 40  # torchrun itself gives its ranks 30


class Torchrun(dg.ConfigurableResource["Torchrun"]):
    """Builds a cache's units in processes of their own, one for each GPU."""

    processes: int | None = Field(None, description="Default: one per GPU, and 1 on a CPU.")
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
        python = self.python or sys.executable
        if not shutil.which(python):
            raise InputError(f"compute.python: {python} is not a program. Check the path.")
        folder = Path(tempfile.mkdtemp(dir=lease.scratch))
        chosen = settings.model_dump(mode="json", exclude_unset=True)
        write_order(folder, Order(pipeline.name, chosen, units, str(lease.lock)))
        processes = self.processes or (self._gpus() if settings.device != "cpu" else 0) or 1
        command = [python, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += [f"--max-restarts={self.restarts}", "-m", "tensorkiln.worker", str(folder)]
        injector = dg.PipesFileContextInjector(str(folder / "context"))
        reader = dg.PipesFileMessageReader(str(folder / "messages"))
        with dg.open_pipes_session(context, injector, reader) as session:
            environment = self._environment(processes) | dict(session.get_bootstrap_env_vars())
            status = _run(command, environment, folder)
        if status:
            raise failure_of(folder, status, (folder / "output").read_text(errors="replace"))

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
            cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
            environment.setdefault("OMP_NUM_THREADS", str(max(1, (cores or 1) // processes)))
        if self.devices:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, self.devices))
        return environment


def _run(command: list[str], environment: dict[str, str], folder: Path) -> int:
    """torchrun's own report of a failure is a traceback that says little, so it goes to a file."""
    with (folder / "output").open("wb") as output:
        process = subprocess.Popen(
            command, env=environment, cwd=folder, stdout=output, stderr=output
        )
        try:
            return process.wait()
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
