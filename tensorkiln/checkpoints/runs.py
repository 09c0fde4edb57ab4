"""The checkpoints in a training run's folder."""

import re
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.checkpoints.dcp import METADATA
from tensorkiln.checkpoints.families import family_of
from tensorkiln.checkpoints.settings import ConvertSettings, ExportSettings
from tensorkiln.checkpoints.tokenizer import PROCESSOR_FILES, TOKENIZER_FILES
from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log
from tensorkiln.core.wording import some


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @property
    def number(self) -> int | None:
        """The epoch or step: the last number in the folder's name."""
        numbers = re.findall(r"[0-9]+", self.folder.name)
        return int(numbers[-1]) if numbers else None

    @property
    def is_saved(self) -> bool:
        """A trainer writes the metadata last."""
        return (self.folder / METADATA).is_file()


def list_checkpoints(settings: ExportSettings) -> list[Checkpoint]:
    """Oldest first, with those that are still being saved."""
    run, prefix = settings.ckpt_path, family_of(settings).epoch_prefix

    def is_checkpoint(folder: Path) -> bool:
        if prefix:
            return bool(re.fullmatch(f"{re.escape(prefix)}[0-9]+", folder.name)) and folder.is_dir()
        return Checkpoint(folder).is_saved or any(folder.glob("*.distcp"))

    if not run.is_dir():
        return []
    itself = run.resolve() if run.name in ("", "..") else run
    if is_checkpoint(itself):
        return [Checkpoint(itself)]
    # A link such as `latest -> step-200` is no checkpoint of its own.
    aliases = {p for p in run.iterdir() if p.is_symlink() and p.resolve().parent == run.resolve()}
    found = [Checkpoint(p) for p in run.iterdir() if p not in aliases and is_checkpoint(p)]
    return sorted(found, key=lambda one: (-1 if one.number is None else one.number, one.folder))


def named_files(settings: ExportSettings) -> list[Path]:
    """The configs and tokenizer files that the settings point to, as far as they are there."""
    names = ("config.json", "generation_config.json", *TOKENIZER_FILES, *PROCESSOR_FILES)
    places = [path for path in (settings.hf_config, settings.tokenizer_path) if path]
    beside = [(path if path.is_dir() else path.parent) / name for path in places for name in names]
    return [path for path in (*places, *beside) if path.is_file()]


def choose_checkpoint(settings: ConvertSettings) -> Checkpoint:
    run, wanted = settings.ckpt_path, settings.ckpt_epoch
    if not run.is_dir():
        raise InputError(f"{run}: no such folder. Give --ckpt-path the training run's folder.")
    found = list_checkpoints(settings)
    if not found and (prefix := family_of(settings).epoch_prefix):
        raise InputError(
            f"{run} has no {prefix}<N> folder. Give --ckpt-path the training run, or add "
            "--hf-config for a checkpoint whose keys are Hugging Face names."
        )
    if not found:
        raise InputError(f"{run} is not a DCP checkpoint and holds none. Check --ckpt-path.")

    candidates = [one for one in found if wanted is None or one.number == wanted]
    if not candidates:
        numbers = some([one.number for one in found], most=100)
        raise InputError(f"{run} has no checkpoint {wanted}. Choose --ckpt-epoch from {numbers}.")
    saved = [one for one in candidates if one.is_saved]
    if not saved and any(candidates[-1].folder.glob("__*.metadata")):
        raise InputError(
            f"{candidates[-1].folder} was saved with use_collectives=False, so no file describes "
            "all ranks' pieces. Save it with collectives."
        )
    if not saved:
        raise InputError(
            f"{candidates[-1].folder} has no {METADATA}: it is still being saved, or a copy left "
            "out hidden files. Wait for it, or choose another checkpoint."
        )
    chosen = saved[-1]
    if len(equals := [one.folder.name for one in saved if one.number == chosen.number]) > 1:
        raise InputError(f"{run}: cannot choose among {some(equals)}. Give --ckpt-path just one.")
    for newer in candidates[candidates.index(chosen) + 1 :]:
        log.warning("Passing over %s, which has no %s yet.", newer.folder, METADATA)
    return chosen
