"""Whether a published folder is fresh, missing or stale, and why. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from tensorkiln.checkpoints.mapping.model_files import GENERATION_CONFIG
from tensorkiln.checkpoints.plan import ReleasePlan, plan
from tensorkiln.checkpoints.record import Record, read_conversion
from tensorkiln.checkpoints.runs.listing import Checkpoint
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.checkpoints.verdicts import recall, remember
from tensorkiln.core.fingerprint import Stamps, digest_file, stamp_before_reading
from tensorkiln.core.status import State
from tensorkiln.core.wording import some

# Where one of these is there, transformers loads it in place of the shards, or on top of them.
_OVERRIDING = ("model.safetensors", "adapter_config.json")


@dataclass(frozen=True)
class ReleaseStatus:
    state: State
    reason: str
    record: Record | None = None


def release_status(
    checkpoint: Checkpoint | None,
    settings: ExportSettings,
    *,
    recheck: bool = False,
    dry_run: bool = False,
) -> ReleaseStatus:
    """The state of `settings.out_dir`. With no `checkpoint`, as after pruning, only damage counts.

    Files are read only where a stamp changed, or with `recheck`.
    """
    out = settings.out_dir.resolve()
    record = read_conversion(out)
    if record is None:
        return ReleaseStatus("missing", "not converted yet")
    fresh = ReleaseStatus("fresh", "up to date" if checkpoint else "kept as it is", record)
    if not recheck and recall("fresh", checkpoint, settings) is not None:
        return fresh

    planned = plan(checkpoint, settings) if checkpoint else None
    stamps = stamp_files(out)
    reason = (planned and _difference(planned, record)) or _damage(out, record)
    if reason:
        return ReleaseStatus("stale", reason, record)
    if not dry_run:
        stamps |= planned.sources.stamps if planned else {}
        remember("fresh", checkpoint, settings, stamps)
    return fresh


def stamp_files(out: Path) -> Stamps:
    present = {str(path): stamp_before_reading(path) for path in out.iterdir() if path.is_file()}
    return {str(out / name): None for name in _OVERRIDING} | present


def _difference(planned: ReleasePlan, record: Record) -> str | None:
    wanted = planned.summary()
    # The epoch only says which checkpoint it was, and a name may be read better now than then.
    if record["source"]["checkpoint"] == planned.checkpoint.folder.name:
        wanted["epoch"] = record["epoch"]
    for name in ("epoch", "weights", "dtype", "shards", "bytes"):
        if record[name] != wanted[name]:
            return f"{name}: {record[name]} is published, and {wanted[name]} is wanted"
    if (record["verify"], planned.settings.verify) == ("load", "full"):
        return "it has passed only --verify load"
    published = {
        name: file["xxh3_128"]
        for name, file in record["files"].items()
        if ".safetensors" not in name
    }
    if GENERATION_CONFIG in published.keys() - planned.files.keys():
        return f"its {GENERATION_CONFIG} hides the generation settings in the source's config"
    if changed := {name for name, _ in published.items() ^ planned.small_file_digests().items()}:
        return f"the source now gives another {some(sorted(changed))}"
    if record["source"]["fingerprint"] != planned.fingerprint:
        more = ", or its witness or alpha" if planned.witness or planned.export.lora else ""
        return f"the checkpoint's weights have changed{more}"
    return None


def _damage(out: Path, record: Record) -> str | None:
    for name in _OVERRIDING:
        if name not in record["files"] and (out / name).exists():
            return f"{name} was added, and changes what transformers loads"
    for name, file in record["files"].items():
        if not (out / name).is_file():
            return f"{name} is missing"
        if (size := (out / name).stat().st_size) != file["bytes"]:
            return f"{name} has {size:,} bytes, not {file['bytes']:,}"
        if digest_file(out / name) != file["xxh3_128"]:
            return f"{name} does not match its checksum"
    return None
