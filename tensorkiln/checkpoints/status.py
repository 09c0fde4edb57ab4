"""Whether a published folder is fresh, missing or stale, and why. Imports no torch."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tensorkiln import __version__
from tensorkiln.checkpoints.plan import Plan, plan
from tensorkiln.checkpoints.release import RECORD, Record, read_record, workshop
from tensorkiln.checkpoints.runs import Checkpoint
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.core.atomic import write_json
from tensorkiln.core.errors import some
from tensorkiln.core.fingerprint import digest_file, digest_json, stamp, stamp_before_reading

_STAMPS = "stamps.json"


@dataclass(frozen=True)
class Status:
    state: Literal["fresh", "missing", "stale"]
    reason: str
    record: Record | None = None


def status(
    checkpoint: Checkpoint | None,
    settings: ExportSettings,
    *,
    recheck: bool = False,
    dry_run: bool = False,
) -> Status:
    """The state of `settings.out_dir`. `checkpoint` is None once the trainer has pruned it.

    Files are read only where a stamp changed, or with `recheck`.
    """
    out = settings.out_dir.resolve()
    record = read_record(out)
    if record is None:
        return Status("missing", "not converted yet")
    fresh = Status("fresh", "up to date" if checkpoint else "kept; its source is gone", record)
    if not recheck and _stamps_hold(checkpoint, settings):
        return fresh

    planned = plan(checkpoint, settings) if checkpoint else None
    stamps = stamp_files(out)
    reason = (planned and _difference(planned, record)) or _damage(out, record)
    if reason:
        return Status("stale", reason, record)
    if not dry_run:
        remember(checkpoint, settings, stamps | (planned.sources.stamps if planned else {}))
    return fresh


def stamp_files(out: Path) -> dict[str, str]:
    return {str(path): stamp_before_reading(path) for path in out.iterdir() if path.is_file()}


def remember(
    checkpoint: Checkpoint | None, settings: ExportSettings, stamps: dict[str, str]
) -> None:
    """Note that the release was fresh with these stamps. Losing the note only costs a read."""
    folder = workshop(settings.out_dir.resolve())
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
        write_json(folder / _STAMPS, {"request": _request(checkpoint, settings), "stamps": stamps})


def _stamps_hold(checkpoint: Checkpoint | None, settings: ExportSettings) -> bool:
    out = settings.out_dir.resolve()
    try:
        note = json.loads((workshop(out) / _STAMPS).read_bytes())
        return (
            note["request"] == _request(checkpoint, settings)
            and str(out / RECORD) in note["stamps"]
            and all(stamp(path) == then for path, then in note["stamps"].items())
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _request(checkpoint: Checkpoint | None, settings: ExportSettings) -> str:
    asked = {name: getattr(settings, name) for name in ExportSettings.model_fields}
    asked |= {"ckpt_path": checkpoint and checkpoint.folder, "version": __version__}
    # A file that is added to one of these folders has no stamp of its own yet.
    folders = [settings.tokenizer_path, settings.hf_config]
    asked["listed"] = [sorted(os.listdir(path)) for path in folders if path and path.is_dir()]
    return digest_json(
        {k: os.path.abspath(v) if isinstance(v, Path) else v for k, v in asked.items()}
    )


def _difference(planned: Plan, record: Record) -> str | None:
    wanted = planned.summary()
    for name in ("epoch", "weights", "dtype", "shards"):
        if record[name] != wanted[name]:
            return f"{name}: {record[name]} is published, and {wanted[name]} is wanted"
    if (record["verify"], planned.settings.verify) == ("load", "full"):
        return "it has passed only --verify load"
    published = {
        name: file["xxh3_128"]
        for name, file in record["files"].items()
        if ".safetensors" not in name
    }
    if changed := {name for name, _ in published.items() ^ planned.small_file_digests().items()}:
        return f"the source now gives another {some(sorted(changed))}"
    if record["source"]["fingerprint"] != planned.fingerprint:
        return "the checkpoint's weights have changed"
    return None


def _damage(out: Path, record: Record) -> str | None:
    for name, file in record["files"].items():
        if not (out / name).is_file():
            return f"{name} is missing"
        if (size := (out / name).stat().st_size) != file["bytes"]:
            return f"{name} has {size:,} bytes, not {file['bytes']:,}"
        if digest_file(out / name) != file["xxh3_128"]:
            return f"{name} does not match its checksum"
    return None
