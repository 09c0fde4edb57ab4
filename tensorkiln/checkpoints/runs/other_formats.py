"""What a run holds in place of checkpoints that we convert, and what to do with it."""

import os
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tensorkiln.checkpoints.families import family_of
from tensorkiln.checkpoints.record import RECORD
from tensorkiln.checkpoints.runs.listing import Checkpoint
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.checkpoints.sources import names_in

_MOST_DEPTH, _MOST_FOLDERS = 4, 2000
_WEIGHTS = r".*\.safetensors|pytorch_model(-.*)?\.bin"
# The first row for which a folder has a file of each pattern describes it.
_FORMATS = {
    (_WEIGHTS, r"config\.json"): (
        "{folder} is a Hugging Face folder already, and needs no conversion. "
        "`tensorkiln parity` checks such a folder."
    ),
    (
        _WEIGHTS
        + r"|pytorch_model_fsdp.*\.bin|(?!rng_state|optimizer|scheduler|scaler).*\.(pt|pth|ckpt)",
    ): (
        "{file} is not a file that a known trainer writes. If torch saved the model's state dict "
        "in it, put it into a folder of its own as checkpoint.pt, and convert that folder."
    ),
}


@dataclass(frozen=True)
class Other:
    checkpoint: Checkpoint
    advice: str
    precedence: int

    @property
    def is_finished(self) -> bool:
        return self.checkpoint.is_saved or not self.checkpoint.reader


def find_other(run: Path) -> Other | None:
    """The finished one with the highest step. Of several at that step, the most useful."""
    places = [(run.parent, [run.name])] if run.is_file() else _folders(run)
    found = [_describe(*place) for place in islice(places, _MOST_FOLDERS)]
    return max(
        filter(None, found),
        key=lambda one: (one.is_finished, one.checkpoint.progress.rank, -one.precedence),
        default=None,
    )


def nothing_recognised(settings: ExportSettings, other: Other | None) -> str:
    run, prefix = settings.ckpt_path, family_of(settings).epoch_prefix
    if run.is_file():
        fault = f"{run} is a file, and --ckpt-path takes a folder."
    elif prefix:
        fault = f"{run} has no {prefix}<N> folder."
    else:
        fault = f"{run} is no checkpoint of a known trainer, nor is any folder directly in it."
    if other:
        return f"{fault} {other.advice}"
    return f"{fault} If the run has not saved yet, wait for it. Otherwise check --ckpt-path."


def _folders(run: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each with its names, the nearest first. Our own releases are left out."""
    queue = deque([(run, 0)])
    while queue:
        folder, depth = queue.popleft()
        if RECORD in (names := names_in(folder)) and depth:
            continue
        yield folder, names
        visible = (name for name in names if not name.startswith("."))
        below = (folder / name for name in visible if depth < _MOST_DEPTH)
        queue.extend((path, depth + 1) for path in below if is_open(path))


def is_open(path: Path) -> bool:
    """This search only words a message, so a folder that is closed to us does not stop it."""
    return os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK)


def _describe(folder: Path, names: list[str]) -> Other | None:
    checkpoint = Checkpoint(folder)
    if checkpoint.reader:
        return Other(checkpoint, f"Give --ckpt-path the checkpoint {folder}.", 0)
    for precedence, (patterns, advice) in enumerate(_FORMATS.items(), start=1):
        files = [next(filter(re.compile(one).fullmatch, names), "") for one in patterns]
        if all(files):
            text = advice.format(folder=folder, file=folder / files[0])
            return Other(checkpoint, text, precedence)
    return None
