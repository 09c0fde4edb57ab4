"""What the libraries may do in a process of ours."""

import os
import sys
import warnings


def quieten_libraries() -> None:
    """No telemetry, and no chatter in logs. Call it before transformers is imported."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("DAGSTER_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Dagster's range of versions is pinned, and users can do nothing about these.
    warnings.filterwarnings("ignore", ".* is currently in (beta|preview)")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
