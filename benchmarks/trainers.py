"""Conversion beside verl's merger and DeepSpeed's zero_to_fp32.py, each as a whole process.

    python -m benchmarks.trainers verl FOLDER
    python -m benchmarks.trainers deepspeed-3 FOLDER

It needs that trainer, which saves a Llama of 1 GB in FOLDER if that is not there.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

SIZES = {"vocab_size": 16384, "hidden_size": 1024, "intermediate_size": 2816}
SIZES |= {"num_hidden_layers": 18, "num_attention_heads": 8}
TOKENIZER = Path(__file__).parents[1] / "tests/fixtures/hrm/run/tokenizer"


def commands(kind, folder, out):
    """Each writes the dtype that the trainer's own converter does."""
    run = folder / "run"
    if kind == "verl":
        ours = {"dtype": "bfloat16"}
        theirs = ["-m", "verl.model_merger", "merge", "--backend=fsdp", f"--target_dir={out}"]
        theirs += [f"--local_dir={run / 'global_step_1/actor'}"]
    else:
        ours = {"dtype": "float32", "hf_config": folder / "config"}
        theirs = ["-m", "deepspeed.utils.zero_to_fp32", run, out, "--safe_serialization"]
    ours |= {"ckpt_path": run, "out_dir": out}
    pairs = (part for pair in ours.items() for part in pair)
    return {
        kind: theirs,
        "tensorkiln, no gate": ["-m", "benchmarks.ungated", *pairs],
        "tensorkiln": ["-m", "tensorkiln", "convert", *(f"--{k}={v}" for k, v in ours.items())],
    }


def measure(arguments, scratch):
    scratch.mkdir()
    started = time.perf_counter()
    with open(scratch / "log", "w") as log:
        process = subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, said = time.perf_counter() - started, (scratch / "log").read_text()
    shutil.rmtree(scratch)
    if status:
        sys.exit(said)
    return seconds, usage.ru_maxrss * 1024e-6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["verl", "deepspeed-2", "deepspeed-3"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    kind, folder = arguments.kind, arguments.folder
    if not folder.exists():
        # In a process of its own, since a child's peak memory starts from its parent's.
        save = f"m.make({kind!r}, m.Path(m.sys.argv[1]), ranks=2, sizes={SIZES}, steps=1)"
        code = f"import tests.checkpoints.trainers.make as m; {save}"
        subprocess.run([sys.executable, "-c", code, folder], check=True)
    if kind == "verl":  # its merger fails without a tokenizer
        shutil.copytree(
            TOKENIZER, folder / "run/global_step_1/actor/huggingface", dirs_exist_ok=True
        )
    for name, command in commands(kind, folder, folder / "scratch/out").items():
        runs = [measure(command, folder / "scratch") for _ in range(arguments.repeats)]
        seconds, peaks = zip(*runs, strict=True)
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        print(
            f"{name}: {statistics.median(seconds):.1f} s ({spread}), {max(peaks):,.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
