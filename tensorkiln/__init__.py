"""Fresh, complete and checked tensors for training runs.

The names in `__all__` are the whole public Python API. Each is imported on first use, so that
the readers work without Dagster or transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorkiln.checkpoints.witness import save_witness
    from tensorkiln.core.errors import KilnError
    from tensorkiln.definitions import project_definitions
    from tensorkiln.probes.read.dataset import ProbeDataset
    from tensorkiln.probes.recorder.recorder import Recorder
    from tensorkiln.store.read.cache import Cache
    from tensorkiln.store.read.sampler import LengthSampler
    from tensorkiln.training.read.training_set import TrainingSet
    from tensorkiln.vision.ming.encoder import MingImageEncoder

__version__ = "0.2.0"
__all__ = [
    "Cache",
    "KilnError",
    "LengthSampler",
    "MingImageEncoder",
    "ProbeDataset",
    "Recorder",
    "TrainingSet",
    "project_definitions",
    "save_witness",
]

_HOMES = {
    "Cache": "tensorkiln.store.read.cache",
    "KilnError": "tensorkiln.core.errors",
    "LengthSampler": "tensorkiln.store.read.sampler",
    "MingImageEncoder": "tensorkiln.vision.ming.encoder",
    "ProbeDataset": "tensorkiln.probes.read.dataset",
    "Recorder": "tensorkiln.probes.recorder.recorder",
    "TrainingSet": "tensorkiln.training.read.training_set",
    "project_definitions": "tensorkiln.definitions",
    "save_witness": "tensorkiln.checkpoints.witness",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
