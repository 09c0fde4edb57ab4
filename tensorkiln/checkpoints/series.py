"""A run's checkpoints as a series of releases, one folder each. Imports no torch."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from tensorkiln.checkpoints.convert import rehearse
from tensorkiln.checkpoints.families import family_of
from tensorkiln.checkpoints.mapping import lora_config
from tensorkiln.checkpoints.mapping.model_files import SMALL_FILES
from tensorkiln.checkpoints.plan import plan
from tensorkiln.checkpoints.readers.stored import NotWholeError
from tensorkiln.checkpoints.readers.table import read_index
from tensorkiln.checkpoints.record import RECORD, Record, warnings_of
from tensorkiln.checkpoints.release import require_replaceable
from tensorkiln.checkpoints.runs.choice import passed_over, unrecognised, why_unsaved
from tensorkiln.checkpoints.runs.listing import Checkpoint, list_checkpoints, named_files, newest
from tensorkiln.checkpoints.runs.other_formats import find_other, nothing_recognised
from tensorkiln.checkpoints.runs.places import WITNESS, config_places
from tensorkiln.checkpoints.settings import ExportSettings, SeriesSettings
from tensorkiln.checkpoints.sources import SourceFiles, names_in
from tensorkiln.checkpoints.status import release_status
from tensorkiln.checkpoints.verdicts import recall
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import InputError, KilnError, explained_os_errors
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.status import State, Status
from tensorkiln.core.wording import listing

_BESIDE = (WITNESS, *SMALL_FILES, *lora_config.FILES)
_SLUG = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")


@dataclass(frozen=True)
class Release:
    key: str
    """The epoch; in a family without epochs, the step's folder's name as a slug."""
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
    unused: list[str]
    """What else the run holds that is not converted, and why."""


def plan_series(
    settings: SeriesSettings, *, only: str | None = None, dry_run: bool = False
) -> Series:
    """Every wanted checkpoint that is whole, and every release that was made before."""
    run, published = settings.ckpt_path, _published(settings)
    found = _by_key(settings, published)
    if not published and not run.exists():
        raise InputError(f"{run}: no such folder. Give ckpt_path the training run.")

    wanted = {
        key: checkpoint
        for key, checkpoint in found.items()
        if only in (None, key) and _is_listed(settings, checkpoint)
    }
    releases, unused = {}, []
    if settings.epochs == "latest":
        saved = {checkpoint: key for key, checkpoint in wanted.items() if checkpoint.is_saved}
        while saved:
            latest = newest(list(saved))
            key = saved.pop(latest)
            if release := _release(settings, key, latest, dry_run):
                releases[key] = release
            if release or key in published:
                unused = passed_over(list(saved), latest)
                wanted = {
                    other: one
                    for other, one in wanted.items()
                    if one not in saved and not one.progress.is_before(latest.progress)
                }
                break
    else:
        for key, checkpoint in wanted.items():
            if release := _release(settings, key, checkpoint, dry_run):
                releases[key] = release
    waiting = [
        _why_not_whole(checkpoint)
        for key, checkpoint in reversed(wanted.items())
        if key not in releases and key not in published
    ]
    for key in published - releases.keys():
        if only in (None, key) and (kept := _release(settings, key, None, dry_run)):
            repair = kept.state != "fresh" and key in found
            releases[key] = (repair and _release(settings, key, found[key], dry_run)) or kept

    if isinstance(settings.epochs, list):
        known = [*found.values(), *map(_named, published)]
        absent = [n for n in settings.epochs if not any(one.answers_to(n) for one in known)]
        waiting += [f"checkpoint {number} is not there" for number in absent]
    if not found and (other := find_other(run)):
        unused.append(nothing_recognised(settings, other))
    elif not found and not published:
        waiting.insert(0, nothing_recognised(settings, None))
    elif not found:
        fault = "holds no checkpoint" if run.exists() else "is not there"
        unused.append(f"{run} {fault}, so the releases are only kept. Check ckpt_path.")
    else:
        unused += unrecognised(settings, list(found.values()))

    def order(key: str) -> tuple[object, ...]:
        return (found.get(key) or _named(key)).progress.rank, key

    return Series([releases[key] for key in sorted(releases, key=order)], waiting, unused)


def series_status(name: str, settings: SeriesSettings, *, rehearsed: bool = False) -> Status:
    """`rehearsed` also asks transformers about each release that is to be made, and is slower."""
    series = plan_series(settings, dry_run=True)
    releases = list(map(_rehearsed, series.releases)) if rehearsed else series.releases
    counts: Counter[str] = Counter(release.state for release in releases)
    reasons = [
        f"{release.settings.out_dir.name} is {release.state}: {release.reason}"
        for release in releases
        if release.state != "fresh"
    ] + _left_out(series)
    figures = {"releases": len(releases)} | {str(state): n for state, n in counts.items()}
    if counts["blocked"]:
        remedy = (
            "fix it or leave it out of `epochs`; "
            f"`tensorkiln backfill {name} --partitions KEY` tries one again"
        )
        return Status("blocked", reasons, remedy, figures)
    if not releases:
        return Status("blocked" if series.unused else "missing", reasons, None, figures)
    if counts["fresh"] == len(releases):
        return Status("fresh", reasons, None, figures)
    state: State = "stale" if counts.keys() - {"missing"} else "missing"
    return Status(state, reasons, f"tensorkiln backfill {name}", figures)


def series_warnings(settings: SeriesSettings) -> list[str]:
    """What holds for the series as it stands. One with no release at all is an error."""
    series = plan_series(settings)
    if not series.releases:
        raise InputError(listing("There is no checkpoint to convert:", _left_out(series)))
    records = [one.record for one in series.releases if one.record and one.state == "fresh"]
    return [*_left_out(series), *(line for record in records for line in warnings_of(record))]


def newest_release(settings: SeriesSettings, epoch: int | None) -> tuple[Path | None, bool]:
    """The folder that passed the gate, if it is sound, and whether a conversion may change that."""
    releases = [
        release
        for release in plan_series(settings, dry_run=True).releases
        if (epoch is None or (release.checkpoint or _named(release.key)).answers_to(epoch))
        and (release.state != "blocked" or release.settings.out_dir.exists())
    ]
    published = [release for release in releases if release.state != "missing"]
    sound = [release.settings.out_dir for release in published[-1:] if release.state == "fresh"]
    return next(iter(sound), None), not releases or releases[-1].state != "fresh"


def source_files(settings: SeriesSettings) -> list[Path]:
    """What a sensor watches. A checkpoint counts once it is saved; logs and the like never do."""
    files, run_files = named_files(settings), family_of(settings).run_files
    for checkpoint in list_checkpoints(settings):
        if _is_listed(settings, checkpoint) and checkpoint.is_saved:
            folder = checkpoint.folder
            beside = (place / name for place in config_places(folder) for name in _BESIDE)
            files += [*checkpoint.files, *filter(Path.is_file, beside)]
            files += [folder.parent / name for name in run_files]
    return files


def _left_out(series: Series) -> list[str]:
    return [*series.unused, *(f"waiting: {why}" for why in series.waiting)]


def _is_listed(settings: SeriesSettings, checkpoint: Checkpoint) -> bool:
    return isinstance(settings.epochs, str) or any(map(checkpoint.answers_to, settings.epochs))


def _named(key: str) -> Checkpoint:
    """Stands for a checkpoint of which only its release is left."""
    return Checkpoint(Path("/", key))


def _prefix(settings: SeriesSettings) -> str:
    """What a release's folder has before its key."""
    return "epoch_" if family_of(settings).epoch_prefix else ""


def _slug(name: str) -> str:
    return "_".join(_SLUG.findall(name)) or digest_json(name)[:8]


def _by_key(settings: SeriesSettings, published: set[str]) -> dict[str, Checkpoint]:
    found: dict[str, Checkpoint] = {}
    for checkpoint in list_checkpoints(settings):
        if _prefix(settings):
            key = str(checkpoint.number)
        else:
            alias = _slug(checkpoint.entry.name)
            key = _slug(checkpoint.name) if checkpoint.entry.is_symlink() else alias
            # A release that is named after a link, such as `latest`, serves until that moves on.
            if alias in published and key not in published:
                release = _release(settings, alias, checkpoint, dry_run=True)
                key = alias if release and release.state == "fresh" else key
        if (other := found.setdefault(key, checkpoint)) != checkpoint:
            raise InputError(f"{other.folder} and {checkpoint.folder} are both {key}. Rename one.")
    return found


def _published(settings: SeriesSettings) -> set[str]:
    out, prefix = settings.out_dir, _prefix(settings)
    if out.is_file():
        raise InputError(f"{out} is a file. Give out_dir a folder.")
    names = [name for name in names_in(out) if name.startswith(prefix) and _SLUG.fullmatch(name)]
    return {name.removeprefix(prefix) for name in names if RECORD in names_in(out / name)}


def _rehearsed(release: Release) -> Release:
    if release.checkpoint and release.state in ("missing", "stale"):
        try:
            with explained_os_errors():
                rehearse(plan(release.checkpoint, release.settings))
        except KilnError as error:
            return replace(release, state="blocked", reason=str(error))
    return release


def _release(
    series: SeriesSettings, key: str, checkpoint: Checkpoint | None, dry_run: bool
) -> Release | None:
    """None where the checkpoint is not whole."""
    if checkpoint and not checkpoint.is_saved:
        return None
    folder = series.out_dir / f"{_prefix(series)}{key}"
    settings = series.model_copy(update={"out_dir": folder})
    try:
        found = release_status(checkpoint, settings, dry_run=dry_run)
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
    if not checkpoint.is_saved:
        return why_unsaved(checkpoint)
    try:
        read_index(checkpoint.folder, SourceFiles())
    except NotWholeError as error:
        return " ".join(str(error).split())
    except (InputError, OSError):
        pass
    return f"{checkpoint.folder} is still being saved"
