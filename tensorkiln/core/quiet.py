"""What the libraries may do in a process of ours."""

import atexit
import gc
import os
import sys
import warnings


def quieten_libraries() -> None:
    """No telemetry, no chatter, and no spinning. Call it before torch is imported."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("DAGSTER_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    # Threads that spin while they wait take several times the CPU where cores are shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Dagster's range of versions is pinned, and users can do nothing about these.
    warnings.filterwarnings("ignore", ".* is currently in (beta|preview)")
    # Full collections of their objects would delay the start by a second, and the exit by another.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
