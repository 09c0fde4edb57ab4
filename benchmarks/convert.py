"""Conversion beside torch's `dcp_to_torch_save`: seconds, and peak memory above the imports.

    python -m benchmarks.convert RUN --gigabytes 1

RUN is made if it is not there: two ranks save float32 weights, their EMA and two moments, so it
takes four times `--gigabytes` of disk. Each measurement is a process of its own (Linux only).
"""

import argparse
import multiprocessing
import os
import re
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch.distributed.checkpoint import save
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from benchmarks.machine import describe
from benchmarks.ungated import convert_ungated
from tensorkiln.checkpoints.convert import convert
from tensorkiln.checkpoints.hrm.adapter import BUFFER, parameter_shapes
from tensorkiln.checkpoints.hrm.demo import describe_run
from tensorkiln.checkpoints.hrm.settings import read_run_settings
from tensorkiln.checkpoints.plan import plan
from tensorkiln.checkpoints.runs.listing import Checkpoint
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.checkpoints.sources import SourceFiles

RANKS = 2
EPOCH = "fsdp2_epoch_1"
WIDTH, VOCABULARY, LAYER_BYTES = 1024, 16384, 55.6e6


def make_run(run, gigabytes):
    layers = 2 * round((gigabytes * 1e9 - 2 * 4 * VOCABULARY * WIDTH) / LAYER_BYTES / 2)
    sizes = {"hidden_size": WIDTH, "num_heads": 8, "n_layers": layers}
    describe_run(run, VOCABULARY, **sizes, H_cycles=2, L_cycles=3)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(save_as_rank, (run, meeting), nprocs=RANKS)


def save_as_rank(rank, run, meeting):
    torch.distributed.init_process_group(
        "gloo", f"file://{meeting}/store", rank=rank, world_size=RANKS
    )
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.manual_seed(rank)
    weights = {}
    settings = read_run_settings(run, SourceFiles())
    for name, (rows, *rest) in parameter_shapes(settings).items():
        # Without the usual scaling by depth, hundreds of random layers blow up any rounding.
        depth = settings.n_layers if "o_proj" in name or "down_proj" in name else 1
        mine = torch.randn(rows // RANKS, *rest).mul_((WIDTH * depth) ** -0.5)
        weights[name] = DTensor.from_local(mine, mesh, [Shard(0)])
    state = {
        name: dict.fromkeys(("exp_avg", "exp_avg_sq", "param_ema"), weight)
        for name, weight in weights.items()
        if name != BUFFER
    }
    save({"model": weights, "optim": {"state": state}}, checkpoint_id=run / EPOCH)
    torch.distributed.destroy_process_group()


def torch_converter(settings):
    dcp_to_torch_save(settings.ckpt_path / EPOCH, settings.out_dir)


def without_the_gate(settings):
    convert_ungated(Checkpoint(settings.ckpt_path / EPOCH), settings)


def with_the_gate(settings):
    for check in convert(Checkpoint(settings.ckpt_path / EPOCH), settings).checks:
        print(f"  {check}")


def memory_mb(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024e-6


def measured(method, settings):
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, started = memory_mb("VmRSS"), time.perf_counter()
    method(settings)
    return time.perf_counter() - started, memory_mb("VmHWM") - before


def measure(method, settings):
    try:
        settings.out_dir.parent.mkdir()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(measured, method, settings).result()
    finally:
        shutil.rmtree(settings.out_dir.parent)


def main():
    methods = {"torch": torch_converter, "ungated": without_the_gate, "gated": with_the_gate}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--methods", nargs="*", choices=methods, default=["torch", "ungated"])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--max-shard-size", default="200MB")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.run.exists():
        make_run(arguments.run, arguments.gigabytes)

    settings = ExportSettings(
        ckpt_path=arguments.run,
        out_dir=arguments.run / f"benchmark-{os.getpid()}" / "out",
        dtype=arguments.dtype,
        max_shard_size=arguments.max_shard_size,
    )
    planned = plan(Checkpoint(arguments.run / EPOCH), settings)
    stored = [4 * torch.Size(tensor.shape).numel() for tensor in planned.export.tensors.values()]
    print(describe())
    print(
        f"{sum(stored) / 1e6:,.0f} MB of weights; the largest tensor is {max(stored) / 1e6:.0f} MB"
    )
    print(f"written as {arguments.dtype}, in shards of {arguments.max_shard_size}")
    for name in arguments.methods:
        runs = [measure(methods[name], settings) for _ in range(arguments.repeats)]
        seconds, peaks = zip(*runs, strict=True)
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{name}: {statistics.median(seconds):.2f} s ({spread}), {max(peaks):,.0f} MB")


if __name__ == "__main__":
    main()
