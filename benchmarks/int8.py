"""What `--store-dtype int8` saves on disk, and how far it moves each token from float32."""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks.dagster_overhead import timed
from tensorkiln import Cache

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    flags = ["--model", options.model, "--prompts", options.prompts, "--compute-dtype", "float32"]
    with tempfile.TemporaryDirectory() as scratch:
        for dtype in ("float32", "bfloat16", "int8"):
            out = Path(scratch, dtype)
            timed("embed", *flags, "--out", out, "--store-dtype", dtype)
            exact, cache = Cache(Path(scratch, "float32")), Cache(out)
            pairs = ((exact[id], cache[id].float()) for id in exact)
            errors = torch.cat(
                [(one - want).norm(dim=-1) / want.norm(dim=-1) for want, one in pairs]
            )
            size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
            print(
                f"{dtype}: {size / 1e6:.1f} MB; of {len(errors):,} tokens the mean error is "
                f"{errors.mean():.2%}, and the largest {errors.max():.2%}"
            )
