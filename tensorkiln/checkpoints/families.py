"""The families of checkpoints. A new one is an adapter, and a row in `FAMILIES`."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.checkpoints.export import Export
from tensorkiln.checkpoints.hrm import adapter as hrm
from tensorkiln.checkpoints.hrm.settings import CONFIG, EPOCH_PREFIX, METADATA
from tensorkiln.checkpoints.mapping import huggingface
from tensorkiln.checkpoints.readers.stored import Index
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.checkpoints.sources import SourceFiles, names_in


@dataclass(frozen=True)
class CheckpointFamily:
    applies: Callable[[ExportSettings], bool]
    adapt: Callable[[Path, Index, ExportSettings, SourceFiles], Export]
    """From a checkpoint's folder and its tensors. It reads any other file through `SourceFiles`."""
    epoch_prefix: str | None = None
    """Its checkpoints are this and a number, and releases `epoch_<N>`. None: any name."""
    run_files: tuple[str, ...] = ()
    """The settings files beside its checkpoints, for a sensor to watch."""


def _is_hrm(settings: ExportSettings) -> bool:
    run = settings.ckpt_path
    if settings.hf_config is not None:
        return False
    if not (names := names_in(run)) and not run.is_file():  # only its releases can tell
        return any(re.fullmatch(r"epoch_[0-9]+", name) for name in names_in(settings.out_dir))
    own = run.name, os.path.basename(os.path.realpath(run))
    return CONFIG in names or any(name.startswith(EPOCH_PREFIX) for name in (*own, *names))


# The first that applies is taken.
FAMILIES = [
    CheckpointFamily(_is_hrm, hrm.adapt, EPOCH_PREFIX, (CONFIG, METADATA)),
    CheckpointFamily(lambda _: True, huggingface.adapt),
]


def family_of(settings: ExportSettings) -> CheckpointFamily:
    return next(family for family in FAMILIES if family.applies(settings))
