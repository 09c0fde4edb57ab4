"""Run the `gpu` tests and the GPU benchmarks from a bare checkout: no Dagster, and no network.

python -m benchmarks.gpu                  # everything
python -m benchmarks.gpu tests text       # some steps
python -m benchmarks.gpu --device cpu     # a rehearsal, with small models

Packages that this Python lacks come from the folder that `benchmarks.gpu_pack` makes.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_pack import GPU, LATENTS, MEDIA, PACK, ROOT, TEXT, requirements, supply

STEPS = ["tests", "text", "media", "latents", "features"]
SIZES = {
    "cuda": {
        "text": ["--model=random-qwen3.5-9b", "--count=50000"],
        "media": [],
        "latents": [],
        "features": ["--random"],
    },
    "cpu": {
        "text": ["--model=random-qwen3.5-small", "--count=8", "--plain-count=1"],
        "media": ["--depth=1", "--images=2", "--bfloat16-images=1", "--rounds=1"],
        "latents": ["--pictures=4", "--resolution=64", "--rounds=1"],
        "features": ["--pictures=4", "--rounds=1", "--random"],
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


def parts(step, options, scratch):
    """The title of each part of a step, the packages that it needs, and its command."""
    common, sizes = ["--device", options.device, "--folder", scratch], SIZES[options.device]
    if step == "text":
        prompts = (options.prompts or write_prompts(scratch / "a.jsonl")).absolute()
        command = ["benchmarks.embed", prompts, "--batched-count=0", *common, *sizes["text"]]
        return [("text", TEXT, command)]
    if step == "media":
        return [("media", MEDIA, ["benchmarks.media", *common, *sizes["media"]])]
    if step != "tests":
        needs = LATENTS if step == "latents" else MEDIA
        return [(step, needs, ["benchmarks.pictures", step, *common, *sizes[step]])]
    # Other test files may import what this machine lacks, so they are not even collected.
    files = {path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()}
    of_media = {path for path in files if path.is_relative_to(ROOT / "tests/vision")}
    of_latents = {path for path in files if path.is_relative_to(ROOT / "tests/latents")}
    pytest = ["pytest", "-q", "-m", "gpu and not hub"]
    return [
        ("text tests", [*TEXT, "pytest"], [*pytest, *sorted(files - of_media - of_latents)]),
        ("media tests", [*MEDIA, "pytest"], [*pytest, *sorted(of_media)]),
        ("latent tests", [*LATENTS, "pytest"], [*pytest, *sorted(of_latents)]),
    ]


def run(needs, command, pack, site):
    if lacking := supply(requirements(needs), pack, site):
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        print(
            f"This needs {' '.join(lacking)}. Install that, or bring the folder {PACK.name} from a "
            f"machine with a network: make gpu-pack PACK='--python {version}'",
            flush=True,
        )
        return False
    paths = os.pathsep.join(filter(None, [str(ROOT), str(site), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-m", *command]
    return not subprocess.run(command, cwd=ROOT, env=environment).returncode


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("steps", nargs="*", help=f"default: {' '.join(STEPS)}")
    parser.add_argument("--device", choices=list(SIZES), default="cuda")
    parser.add_argument("--prompts", type=Path, help="default: made-up ones")
    parser.add_argument("--folder", type=Path, help="for some 30 GB; default: the temporary folder")
    parser.add_argument("--pack", type=Path, default=PACK, help=f"default: {PACK.name}")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"there is no step {', '.join(sorted(unknown))}, only {', '.join(STEPS)}")
    if options.device == "cuda":
        import torch

        if not torch.cuda.is_available():  # every test would skip, which looks like a pass
            parser.error("torch sees no GPU. To rehearse without one, add --device cpu")

    failed = []
    with tempfile.TemporaryDirectory(dir=options.folder) as unpacked:
        site = Path(unpacked).absolute()
        if options.device == "cuda" and (lacking := supply(requirements(GPU), options.pack, site)):
            print(f"Without {' '.join(lacking)}, linear attention is slow.", flush=True)
        for step in options.steps or STEPS:
            with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
                for title, needs, command in parts(step, options, Path(scratch).absolute()):
                    print(f"\n== {title}", flush=True)
                    if not run(needs, command, options.pack, site):
                        failed.append(title)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
