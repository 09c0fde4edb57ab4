"""The checkpoints in a training run's folder, and which of them is the newest."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tensorkiln.checkpoints.families import family_of
from tensorkiln.checkpoints.mapping.model_files import SMALL_FILES, given_config
from tensorkiln.checkpoints.readers.table import DCP, UNSHARDED, Reader, reader_of
from tensorkiln.checkpoints.record import RECORD
from tensorkiln.checkpoints.runs.names import Progress, last_number, progress_of
from tensorkiln.checkpoints.runs.places import INNER_FOLDER, STEP_FOLDER
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.checkpoints.sources import names_in
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.names import is_clutter
from tensorkiln.core.files.paths import require_target
from tensorkiln.core.hub import PIPELINE_INDEX
from tensorkiln.core.wording import some

_STEP_FOLDER_DEPTH = 3
_OPTIMIZER = re.compile(r"optim(izer)?(_[0-9]+)?")
# torchtitan and accelerate keep the steps in a folder of this name.
_HOLDERS = ("checkpoint", "checkpoints")
_VERSIONED = re.compile(r"(.*(?<![a-z])(?:v|version)[-_=]?)(0|[1-9][0-9]*)", re.IGNORECASE)
_NEVER_NEWEST = re.compile(r"(?<![a-z])(best|init|initial|base|pretrained)(?![a-z])")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    """The one that has the weights."""
    outer: Path | None = None
    """The step's folder, where the weights were found one below it."""

    @property
    def entry(self) -> Path:
        """What the run lists."""
        return self.outer or self.folder

    @cached_property
    def name(self) -> str:
        """The name that says its step: its own, its link's target's, or that of a folder above."""
        real = Path(os.path.realpath(self.entry))
        above = [parent.name for parent in real.parents][:_STEP_FOLDER_DEPTH]
        names = [self.entry.name, real.name, *filter(STEP_FOLDER.match, above)]
        return next((name for name in names if progress_of(name).rank), self.entry.name)

    @cached_property
    def progress(self) -> Progress:
        return progress_of(self.name)

    @property
    def number(self) -> int | None:
        return self.progress.number

    def answers_to(self, number: int) -> bool:
        """`model-v3` has no step and `step-3k` another, but each can be asked for as 3."""
        counted = number in self.progress.rank
        if (
            counted
            or self.number is None
            or self.name.lower().endswith((f"{number}k", f"{number}m"))
        ):
            return number in (self.number, last_number(self.name))
        return number == self.number

    @property
    def reader(self) -> Reader | None:
        """None for a folder that has no weights, or only an optimizer's."""
        return None if _OPTIMIZER.fullmatch(self.folder.name) else reader_of(self.folder)

    @property
    def why_unsaved(self) -> str | None:
        return (self.reader or DCP).why_unsaved(self.folder, names_in(self.folder))

    @property
    def is_saved(self) -> bool:
        return self.why_unsaved is None

    @property
    def files(self) -> list[Path]:
        names = names_in(self.folder) if (reader := self.reader) else []
        return [self.folder / name for name in names if reader and reader.files.fullmatch(name)]


def checkpoint_in(folder: Path) -> Checkpoint:
    """A step's folder, or the trainer's own folder within it."""
    if reader_of(folder) is DCP:
        return Checkpoint(folder)
    inner = [folder / name for name in names_in(folder) if INNER_FOLDER.fullmatch(name)]
    inner = [path for path in inner if reader_of(path)]
    return Checkpoint(inner[0], folder) if len(inner) == 1 else Checkpoint(folder)


def list_checkpoints(settings: ExportSettings) -> list[Checkpoint]:
    """Oldest first, as far as the names say, with those that are still being saved."""
    run, prefix = settings.ckpt_path, family_of(settings).epoch_prefix
    for path in (run, *run.parents):
        require_target(path)
    real = Path(os.path.realpath(run))
    candidates = map(Checkpoint, (real,) if run.name in ("", "..") else (run, real))
    itself = [one for one in candidates if _is_checkpoint(one, prefix)][:1]
    # A trainer may leave its last adapter or state dict in the run's folder, beside the steps.
    if itself and (prefix or itself[0].reader is not UNSHARDED):
        return itself
    holders = [run, *(run / name for name in _HOLDERS if not prefix)]
    return next(filter(None, (_listed_in(holder, prefix) for holder in holders)), itself)


def _is_named_as_one(folder: Path, prefix: str | None) -> bool:
    if prefix:
        return bool(re.fullmatch(f"{re.escape(prefix)}[0-9]+", folder.name))
    return folder.name.startswith(".") or not is_clutter(folder.name)


def _is_checkpoint(one: Checkpoint, prefix: str | None) -> bool:
    if not _is_named_as_one(one.entry, prefix):
        return False
    return one.folder.is_dir() if prefix else bool(one.reader) and not (one.entry / RECORD).exists()


def _listed_in(run: Path, prefix: str | None) -> list[Checkpoint]:
    entries = [run / name for name in names_in(run) if _is_named_as_one(run / name, prefix)]
    for path in entries:
        # `best -> step-100` is left behind when step-100 is pruned, and hides nothing.
        if path.is_symlink() and Path(os.path.realpath(path)).parent != Path(os.path.realpath(run)):
            require_target(path)
    # A link such as `latest -> step-200` is no checkpoint of its own.
    entries.sort(key=lambda path: (path.is_symlink(), not progress_of(path.name).rank))
    distinct = {os.path.realpath(path): path for path in reversed(entries)}
    folders = [checkpoint_in(path) for path in distinct.values() if path.is_dir()]
    found = [one for one in folders if _is_checkpoint(one, prefix)]
    # A save that has only begun, or is in another format, is known by its name alone.
    known = {one.progress for one in found if one.progress.rank}
    kinds = {progress.kind for progress in known}
    others = [one for one in folders if one.progress.kind in kinds and one.progress not in known]
    return sorted([*found, *others], key=in_order)


def in_order(checkpoint: Checkpoint) -> tuple[object, ...]:
    return checkpoint.progress.rank, checkpoint.folder


def newest(saved: Sequence[Checkpoint]) -> Checkpoint:
    """Refuses to guess."""
    rivals = [one for one in saved if one.progress.rank or not _NEVER_NEWEST.search(one.name)]
    latest = [
        one
        for one in rivals or saved
        if not any(one.progress.is_before(other.progress) for other in reversed(rivals))
    ]
    # model-v1 and model-v2 give no step, but they do give an order.
    versions = [found for one in latest if (found := _VERSIONED.fullmatch(one.name))]
    names = {found[0] for found in versions}
    if len(names) == len(latest) and len({found[1] for found in versions}) == 1:
        return max(latest, key=lambda one: last_number(one.name) or 0)
    if len(latest) > 1:
        raise InputError(
            f"{latest[0].entry.parent}: the names do not say which is the newest of "
            f"{some((one.entry.name for one in latest), most=20)}. Give --ckpt-path just one."
        )
    return latest[0]


def named_files(settings: ExportSettings) -> list[Path]:
    """The configs and tokenizer files that the settings point to, as far as they are there."""
    places = [path for path in (settings.hf_config, settings.tokenizer_path) if path]
    if settings.hf_config and (settings.hf_config / PIPELINE_INDEX).is_file():
        places.append(given_config(settings.hf_config))
    folders = [path if path.is_dir() else path.parent for path in places]
    beside = [folder / name for folder in folders for name in SMALL_FILES]
    return [path for path in (*places, *beside) if path.is_file()]
