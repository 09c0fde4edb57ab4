"""The one checkpoint that `convert` takes from a run, and why it does not take the others."""

import os

from tensorkiln.checkpoints.families import family_of
from tensorkiln.checkpoints.readers.dcp import METADATA
from tensorkiln.checkpoints.record import RECORD
from tensorkiln.checkpoints.runs.listing import Checkpoint, list_checkpoints, newest
from tensorkiln.checkpoints.runs.other_formats import find_other, is_open, nothing_recognised
from tensorkiln.checkpoints.runs.places import FURTHER_MODEL, INNER_FOLDER
from tensorkiln.checkpoints.settings import ConvertSettings, ExportSettings
from tensorkiln.checkpoints.sources import names_in
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.names import is_clutter
from tensorkiln.core.progress import log
from tensorkiln.core.wording import some


def choose_checkpoint(settings: ConvertSettings) -> Checkpoint:
    run, wanted = settings.ckpt_path, settings.ckpt_epoch
    found = list_checkpoints(settings)
    if not run.exists():
        raise InputError(f"{run}: no such folder. Give --ckpt-path the training run's folder.")
    if not found:
        raise InputError(nothing_recognised(settings, find_other(run)))

    candidates = [one for one in found if wanted is None or one.answers_to(wanted)]
    if not candidates:
        numbers = some([one.number for one in found if one.number is not None], most=100)
        remedy = f"Choose --ckpt-epoch from {numbers}"
        if not numbers:
            remedy = "No name here gives a step, so leave out --ckpt-epoch"
        raise InputError(f"{run} has no checkpoint {wanted}. {remedy}.")
    saved = [one for one in candidates if one.is_saved]
    if not saved:
        raise InputError(why_unsaved(candidates[-1]))
    if wanted is not None and len(saved) > 1:
        names = some(one.entry.name for one in saved)
        raise InputError(f"{run}: cannot choose among {names}. Give --ckpt-path just one.")
    chosen = newest(saved)
    for warning in passed_over(candidates, chosen):
        log.warning("%s", warning)
    for warning in unrecognised(settings, found) if wanted is None else []:
        log.warning("%s", warning)
    return chosen


def passed_over(found: list[Checkpoint], chosen: Checkpoint) -> list[str]:
    """Warnings for the step's other models, and for checkpoints not known to be older."""
    further = filter(FURTHER_MODEL.fullmatch, names_in(chosen.entry))
    models = [f"Passing over {chosen.entry / name}, another model of the step." for name in further]
    return models + [
        f"Passing over {one.folder}, whose name gives no step."
        if one.is_saved
        else f"Passing over {why_unsaved(one)}"
        for one in found
        if one != chosen and not one.progress.is_before(chosen.progress)
    ]


def why_unsaved(checkpoint: Checkpoint) -> str:
    folder = checkpoint.folder
    if not checkpoint.reader and (other := find_other(folder)):
        return f"{folder}: it is no checkpoint of a known trainer. {other.advice}"
    return f"{folder}: {checkpoint.why_unsaved}"


def unrecognised(settings: ExportSettings, found: list[Checkpoint]) -> list[str]:
    """Warnings for the run's other folders that hold a checkpoint which may be the newest."""
    run, prefix = settings.ckpt_path, family_of(settings).epoch_prefix
    taken = {os.path.realpath(one.entry) for one in found}
    if os.path.realpath(run) in taken:
        return []
    taken |= {os.path.realpath(one.entry.parent) for one in found}
    others = [run / name for name in names_in(run) if os.path.realpath(run / name) not in taken]
    misnamed = [path.name for path in others if prefix and os.path.exists(path / METADATA)]
    warnings = [
        f"Passing over {some(misnamed)} in {run}: only folders named {prefix}<N> are converted."
    ] * bool(misnamed)
    is_one_step = all(INNER_FOLDER.fullmatch(one.entry.name) for one in found)
    if (loose := Checkpoint(run).files) and not is_one_step:
        warnings.append(f"Passing over {loose[0]}, which lies beside the steps.")
    for path in others:
        if path.name in misnamed or is_clutter(path.name) or not is_open(path):
            continue
        other = None if (path / RECORD).exists() else find_other(path)
        if other and not any(other.checkpoint.progress.is_before(one.progress) for one in found):
            warnings.append(f"Passing over {path}, which is no step of the run. {other.advice}")
    return warnings
