"""The families of checkpoints. A new one is an adapter, and a row in `FAMILIES`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.checkpoints import huggingface
from tensorkiln.checkpoints.dcp import StoredTensor
from tensorkiln.checkpoints.export import Export
from tensorkiln.checkpoints.hrm import adapter as hrm
from tensorkiln.checkpoints.hrm.settings import CONFIG, METADATA
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.checkpoints.sources import Sources


@dataclass(frozen=True)
class Family:
    applies: Callable[[ExportSettings], bool]
    adapt: Callable[[Path, dict[str, StoredTensor], ExportSettings, Sources], Export]
    """From a checkpoint's folder and its tensors. It reads any other file through `Sources`."""
    epoch_prefix: str | None = None
    """Its checkpoints are this and a number, and releases `epoch_<N>`. None: any DCP folder."""
    run_files: tuple[str, ...] = ()
    """The settings files beside its checkpoints, for a sensor to watch."""


# The first that applies is taken.
FAMILIES = [
    Family(lambda settings: settings.hf_config is not None, huggingface.adapt),
    Family(lambda _: True, hrm.adapt, "fsdp2_epoch_", (CONFIG, METADATA)),
]


def family_of(settings: ExportSettings) -> Family:
    return next(family for family in FAMILIES if family.applies(settings))
