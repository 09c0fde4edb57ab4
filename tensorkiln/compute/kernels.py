"""Keeps transformers' models on their torch code, whichever kernel packages are installed.

Those models are the reference for every faster way. Left alone, a modeling file binds a package's
GPU kernels as it is imported. They compute float32 as TF32, and some releases call them on a CPU.
"""

import logging
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_PACKAGES = ("fla", "causal_conv1d", "mamba_ssm")


def hide_kernels_from_transformers() -> None:
    """Holds for each modeling file that this process imports later. Other code sees the kernels."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
        logging.getLogger("transformers.integrations.hub_kernels").addFilter(_is_not_advice)


def _is_not_advice(record: logging.LogRecord) -> bool:
    """transformers would tell the user to install a package that it is never shown."""
    return "falling back to its reference PyTorch implementation" not in record.getMessage()


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (name.startswith("transformers.models.") and ".modeling_" in name):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        imported = {name: sys.modules[name] for name in _PACKAGES if name in sys.modules}
        hidden: dict[str, Any] = dict.fromkeys(_PACKAGES)  # importing a name that is None fails
        sys.modules.update(hidden)
        try:
            super().exec_module(module)
        finally:
            for name in _PACKAGES:
                del sys.modules[name]
            sys.modules.update(imported)


_FINDER = _Finder()
