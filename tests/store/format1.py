"""Caches that version 0.1.0 wrote, with their inputs, and the commands that made them."""

import shutil
from pathlib import Path

from tests.vision.helpers import MODEL as MING

SAMPLES = Path(__file__).with_name("written_by_0_1_0")
MODEL = Path(__file__).parents[1] / "platform/written_by_0_1_0/model"
RECIPE = ["--max-length", 80]
POOLED = ["--max-length", 32, "--output", "pooled", "--template", "a {}", "--skip-index"]


def copy_of(name, folder):
    """Copies the cache and its inputs into `folder`, and gives the command that updates it."""
    shutil.copytree(SAMPLES / name, folder / name)
    flags = ["--out", folder / name, "--compute-dtype", "float32"]
    if name == "media":
        pictures = shutil.copytree(SAMPLES / "pictures", folder / "pictures")
        flags += ["--media", pictures, "--max-pixels", 4096, "--shard-size", 2]
        return ["embed-media", "--model", MING, *flags]
    flags += ["--prompts", shutil.copy(SAMPLES / f"{name}.jsonl", folder), "--prune"]
    model = [SAMPLES / "bert", *POOLED] if name == "pooled" else [MODEL, *RECIPE]
    return ["embed", "--model", *model, *flags, "--shard-size", 4]
