"""A run's checkpoints as a series of releases, one folder each. Imports no torch."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tensorkiln.checkpoints.dcp import METADATA, NotWholeError, read_index
from tensorkiln.checkpoints.families import family_of
from tensorkiln.checkpoints.plan import plan
from tensorkiln.checkpoints.release import RECORD, Record, require_replaceable
from tensorkiln.checkpoints.runs import Checkpoint, list_checkpoints, named_files
from tensorkiln.checkpoints.settings import ExportSettings, SeriesSettings
from tensorkiln.checkpoints.sources import Sources
from tensorkiln.checkpoints.status import standing
from tensorkiln.checkpoints.verdicts import recall
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import InputError
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.status import State, Status

_SLUG = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")


@dataclass(frozen=True)
class Release:
    key: str
    """The epoch; in a family without epochs, the DCP folder's name as a slug."""
    settings: ExportSettings
    """With this release's own `out_dir`."""
    checkpoint: Checkpoint | None
    """None where a release is only kept."""
    state: State
    reason: str
    record: Record | None = None
    refusal: list[Check] = field(default_factory=list)
    """The gate's results, if it has refused these very sources."""


@dataclass(frozen=True)
class Series:
    releases: list[Release]
    waiting: list[str]
    """Why other wanted checkpoints cannot be converted yet."""


def plan_series(
    settings: SeriesSettings, *, only: str | None = None, dry_run: bool = False
) -> Series:
    """Every wanted checkpoint that is whole, and every release that was made before."""
    found = _by_key(settings)
    published = _published(settings)
    if not published and not settings.ckpt_path.is_dir():
        raise InputError(f"{settings.ckpt_path}: no such folder. Give ckpt_path the training run.")

    releases, waiting = {}, []
    for key, checkpoint in reversed(found.items()):
        if isinstance(settings.epochs, list) and checkpoint.number not in settings.epochs:
            continue
        if only not in (None, key):
            continue
        if release := _release(settings, key, checkpoint, dry_run):
            releases[key] = release
        elif key not in published:
            waiting.append(_why_not_whole(checkpoint))
            continue
        if settings.epochs == "latest":
            break
    for key in published - releases.keys():
        if only in (None, key) and (kept := _release(settings, key, None, dry_run)):
            repair = kept.state != "fresh" and key in found
            releases[key] = (repair and _release(settings, key, found[key], dry_run)) or kept

    if isinstance(settings.epochs, list):
        known = {Checkpoint(Path(key)).number for key in published}
        known |= {checkpoint.number for checkpoint in found.values()}
        waiting += [f"checkpoint {n} is not there" for n in settings.epochs if n not in known]
    ordered = sorted(releases, key=lambda key: (Checkpoint(Path(key)).number or 0, key))
    return Series([releases[key] for key in ordered], waiting)


def series_status(name: str, settings: SeriesSettings) -> Status:
    series = plan_series(settings, dry_run=True)
    counts: Counter[str] = Counter(release.state for release in series.releases)
    reasons = [
        f"{release.settings.out_dir.name} is {release.state}: {release.reason}"
        for release in series.releases
        if release.state != "fresh"
    ] + [f"waiting: {why}" for why in series.waiting]
    figures = {"releases": len(series.releases)} | {str(state): n for state, n in counts.items()}
    if counts["blocked"]:
        remedy = (
            "mend it or leave it out of `epochs`; "
            f"`tensorkiln backfill {name} --partitions KEY` tries one again"
        )
        return Status("blocked", reasons, remedy, figures)
    if not series.releases:
        return Status("missing", reasons or ["the run has no checkpoint yet"], None, figures)
    if counts["fresh"] == len(series.releases):
        return Status("fresh", reasons, None, figures)
    state: State = "stale" if counts.keys() - {"missing"} else "missing"
    return Status(state, reasons, f"tensorkiln backfill {name}", figures)


def source_files(settings: SeriesSettings) -> list[Path]:
    """What a sensor watches. A checkpoint counts once it is saved; logs and the like never do."""
    files, run_files = named_files(settings), family_of(settings).run_files
    for checkpoint in list_checkpoints(settings):
        wanted = not isinstance(settings.epochs, list) or checkpoint.number in settings.epochs
        if wanted and checkpoint.is_saved:
            folder = checkpoint.folder
            files += [folder / METADATA, *folder.glob("*.distcp")]
            files += [folder.parent / name for name in run_files]
    return files


def _prefix(settings: SeriesSettings) -> str:
    """What a release's folder has before its key."""
    return "epoch_" if family_of(settings).epoch_prefix else ""


def _by_key(settings: SeriesSettings) -> dict[str, Checkpoint]:
    found: dict[str, Checkpoint] = {}
    for checkpoint in list_checkpoints(settings):
        key = str(checkpoint.number) if _prefix(settings) else checkpoint.folder.name
        key = "_".join(_SLUG.findall(key)) or digest_json(key)[:8]
        if (other := found.setdefault(key, checkpoint)) != checkpoint:
            raise InputError(f"{other.folder} and {checkpoint.folder} are both {key}. Rename one.")
    return found


def _published(settings: SeriesSettings) -> set[str]:
    prefix = _prefix(settings)
    names = (record.parent.name for record in settings.out_dir.glob(f"{prefix}*/{RECORD}"))
    return {name.removeprefix(prefix) for name in names if _SLUG.fullmatch(name)}


def _release(
    series: SeriesSettings, key: str, checkpoint: Checkpoint | None, dry_run: bool
) -> Release | None:
    """None where the checkpoint is not whole."""
    if checkpoint and not checkpoint.is_saved:
        return None
    folder = series.out_dir / f"{_prefix(series)}{key}"
    settings = series.model_copy(update={"out_dir": folder})
    try:
        found = standing(checkpoint, settings, dry_run=dry_run)
        if found.state == "fresh":
            return Release(key, settings, checkpoint, "fresh", found.reason, found.record)
        if checkpoint is None:
            reason = f"{found.reason}, and its source is gone. Restore the folder, or delete it."
            return Release(key, settings, None, "blocked", reason)
        if checks := [Check(**fields) for fields in recall("refused", checkpoint, settings) or []]:
            return Release(key, settings, checkpoint, "blocked", str(checks[-1]), refusal=checks)
        plan(checkpoint, settings)
        require_replaceable(folder)
    except (NotWholeError, FileNotFoundError):
        return None
    except InputError as error:
        return Release(key, settings, checkpoint, "blocked", str(error))
    return Release(key, settings, checkpoint, found.state, found.reason, found.record)


def _why_not_whole(checkpoint: Checkpoint) -> str:
    try:
        read_index(checkpoint.folder, Sources())
    except NotWholeError as error:
        return " ".join(str(error).split())
    except (InputError, OSError):
        pass
    return f"{checkpoint.folder} is still being saved"
