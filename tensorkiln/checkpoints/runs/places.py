"""Where a trainer puts the weights of a step, and the files that belong to them."""

import os
import re
from pathlib import Path

WITNESS = "witness.safetensors"
STEP_FOLDER = re.compile(r"(checkpoint|ckpt|(global_)?step|iter|epoch)[-_=]?[0-9]")
# The names that accelerate, verl and DeepSpeed give the weights' folder within a step's.
INNER_FOLDER = re.compile(r"pytorch_model(_fsdp_0)?|actor|global_step[0-9]+")
FURTHER_MODEL = re.compile(r"pytorch_model(_fsdp)?_[1-9][0-9]*(\.bin)?|critic")


def step_folders(folder: Path) -> list[Path]:
    """The folder of the weights, then the step's own folder if that is another."""
    real = Path(os.path.realpath(folder))
    # On its own, DeepSpeed puts global_step5 straight into the run.
    is_a_step = real.name.startswith("global_step") and not STEP_FOLDER.match(real.parent.name)
    return [real, real.parent] if INNER_FOLDER.fullmatch(real.name) and not is_a_step else [real]


def surroundings(folder: Path) -> list[Path]:
    """The step's folders, then the run's."""
    folders = step_folders(folder)
    return [*folders, folders[-1].parent]


def config_places(folder: Path) -> list[Path]:
    return [folder / "huggingface", *surroundings(folder)]
