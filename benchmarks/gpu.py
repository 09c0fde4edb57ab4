"""Run the `gpu` tests and the GPU benchmarks from a bare checkout: no Dagster, and no network.

python -m benchmarks.gpu                  # everything
python -m benchmarks.gpu tests text       # some steps
python -m benchmarks.gpu --device cpu     # a rehearsal, with small models
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
STEPS = ["tests", "text", "media"]
# Package -> module. An image with torch and transformers has most of them.
NEEDS = {"pillow": "PIL", "pyyaml": "yaml"}
NEEDS |= {name: name for name in ("av", "cyclopts", "ftfy", "numpy", "pyarrow", "pydantic", "rich")}
NEEDS |= {name: name for name in ("pytest", "threadpoolctl", "torch", "transformers", "xxhash")}
SIZES = {
    "cuda": {"text": ["--model=random-qwen3.5-9b", "--count=50000"], "media": []},
    "cpu": {
        "text": ["--model=random-qwen3.5-small", "--count=8", "--plain-count=1"],
        "media": ["--depth=1", "--images=2", "--bfloat16-images=1", "--rounds=1"],
    },
}


def write_prompts(path):
    """Made-up words, as many a prompt as in PartiPrompts: 9 on average, and up to 67."""
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(2000)]
    counts = (min(67, max(1, round(chance.lognormvariate(1.93, 0.77)))) for _ in range(1632))
    rows = (json.dumps({"prompt": " ".join(chance.choices(words, k=count))}) for count in counts)
    path.write_text("\n".join(rows))
    return path


def commands(options, scratch):
    # Other test files may import what this machine lacks, so they are not even collected.
    files = [path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()]
    prompts = options.prompts.absolute() if options.prompts else write_prompts(scratch / "a.jsonl")
    common, sizes = ["--device", options.device, "--folder", scratch], SIZES[options.device]
    return {
        "tests": ["pytest", "-q", "-m", "gpu and not hub", *sorted(files)],
        "text": ["benchmarks.embed", prompts, "--batched-count=0", *common, *sizes["text"]],
        "media": ["benchmarks.media", *common, *sizes["media"]],
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("steps", nargs="*", help=f"default: {' '.join(STEPS)}")
    parser.add_argument("--device", choices=list(SIZES), default="cuda")
    parser.add_argument("--prompts", type=Path, help="default: made-up ones")
    parser.add_argument("--folder", type=Path, help="for some 30 GB; default: the temporary folder")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"there is no step {', '.join(sorted(unknown))}, only {', '.join(STEPS)}")
    if missing := [package for package, module in NEEDS.items() if not find_spec(module)]:
        parser.error(f"install these first: {' '.join(missing)}")
    if options.device == "cuda":
        import torch

        if not torch.cuda.is_available():  # every test would skip, which looks like a pass
            parser.error("torch sees no GPU. To rehearse without one, add --device cpu")

    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    failed = []
    for step in options.steps or STEPS:
        print(f"\n== {step}", flush=True)
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            command = [sys.executable, "-m", *commands(options, Path(scratch).absolute())[step]]
            if subprocess.run(command, cwd=ROOT, env=environment).returncode:
                failed.append(step)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
