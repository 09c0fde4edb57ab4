"""Verdicts that hold until a file or a setting changes. Losing one costs only time."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from tensorkiln import __version__
from tensorkiln.checkpoints.release import work_folder
from tensorkiln.checkpoints.runs.listing import Checkpoint
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.core.files.records import read_record, write_record
from tensorkiln.core.fingerprint import digest_json, stamp

Verdict = Literal["fresh", "refused"]


def remember(
    verdict: Verdict,
    checkpoint: Checkpoint | None,
    settings: ExportSettings,
    stamps: Mapping[str, str | None],
    checks: Sequence[dict[str, Any]] = (),
) -> None:
    record = {"request": _request(checkpoint, settings), "stamps": stamps, "checks": checks}
    with suppress(OSError):
        write_record(_path(verdict, settings), record)


def recall(
    verdict: Verdict, checkpoint: Checkpoint | None, settings: ExportSettings
) -> list[dict[str, Any]] | None:
    """The checks that were recorded with the verdict, or None if it no longer holds."""
    with suppress(OSError):
        record = read_record(_path(verdict, settings))
        if record.get("request") == _request(checkpoint, settings) and all(
            stamp(path) == then for path, then in record["stamps"].items()
        ):
            return list(record["checks"])
    return None


def forget(verdict: Verdict, settings: ExportSettings) -> None:
    _path(verdict, settings).unlink(missing_ok=True)


def _path(verdict: Verdict, settings: ExportSettings) -> Path:
    return work_folder(settings.out_dir.resolve()) / f"{verdict}.json"


def _request(checkpoint: Checkpoint | None, settings: ExportSettings) -> str:
    asked = {name: getattr(settings, name) for name in ExportSettings.model_fields}
    asked["ckpt_path"] = checkpoint and checkpoint.folder
    # Real paths, since a link can be pointed elsewhere.
    plain = {k: os.path.realpath(v) if isinstance(v, Path) else v for k, v in asked.items()}
    return digest_json([__version__, plain])
