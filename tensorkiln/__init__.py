"""Fresh, complete and checked tensors for training runs.

The names in `__all__` are the whole public Python API. Each is imported on first use, so that
the readers work without Dagster or transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorkiln.core.errors import KilnError
    from tensorkiln.definitions import project_definitions
    from tensorkiln.probes.dataset import ProbeDataset
    from tensorkiln.store.reader import Cache
    from tensorkiln.store.sampler import LengthSampler
    from tensorkiln.vision.encoder import MingImageEncoder

__version__ = "0.1.0"
__all__ = [
    "Cache",
    "KilnError",
    "LengthSampler",
    "MingImageEncoder",
    "ProbeDataset",
    "project_definitions",
]

_HOMES = {
    "Cache": "tensorkiln.store.reader",
    "KilnError": "tensorkiln.core.errors",
    "LengthSampler": "tensorkiln.store.sampler",
    "MingImageEncoder": "tensorkiln.vision.encoder",
    "ProbeDataset": "tensorkiln.probes.dataset",
    "project_definitions": "tensorkiln.definitions",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
