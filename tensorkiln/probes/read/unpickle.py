"""`torch.load` for other people's files: plain data comes out, and nothing is executed."""

import argparse
import pickle
import re
import threading
import warnings
import zipfile
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch

from tensorkiln.core.errors import InputError

# Pickles name these by module, and both numpy 2 and Python 3.13 moved them.
_ALLOWED: list[Any] = [
    argparse.Namespace,
    (bytes, "builtins.bytes"),  # the data of an empty array
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdgFDGSUMm"},
    *(
        (function, f"numpy.{core}.multiarray.{name}")
        for core in ("core", "_core")
        for name, function in [
            ("_reconstruct", np.empty(0).__reduce__()[0]),
            ("scalar", np.float32(0).__reduce__()[0]),
        ]
    ),
    *(
        (kind, f"{module}.{pure}{system}Path")
        for module in ("pathlib", "pathlib._local")
        for pure in ("", "Pure")
        for system, kind in [("Posix", PurePosixPath), ("Windows", PureWindowsPath)]
    ),
]
# torch keeps one allow-list for the whole process.
_ALLOW_LIST_LOCK = threading.Lock()


def load_plain(path: Path, *, mmap: bool) -> Any:
    """The file's content on the CPU. Files in torch's old format cannot be mapped."""
    with _ALLOW_LIST_LOCK:
        # Leaving `safe_globals` removes its entries, even those that the caller had added.
        already = torch.serialization.get_safe_globals()
        ours = [entry for entry in _ALLOWED if entry not in already]
        try:
            with torch.serialization.safe_globals(ours), warnings.catch_warnings(action="ignore"):
                mmap = mmap and zipfile.is_zipfile(path)
                return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        except (PermissionError, FileNotFoundError, MemoryError):
            raise
        except Exception as error:  # a broken file can fail in any way
            raise InputError(_explain(error)) from error


def _explain(error: Exception) -> str:
    if not isinstance(error, pickle.UnpicklingError):
        return "is cut short or damaged. Copy or record it again"
    if refused := re.search(r"(?:GLOBAL |but got <class ')([\w.]+)", str(error)):
        return (
            f"holds {refused[1]}, which is not allowed and was not run. Save only tensors, plain "
            "values, numpy arrays and scalars, paths and argparse.Namespace"
        )
    return "is not a torch.save file with the default pickle protocol. Save it again as one"
