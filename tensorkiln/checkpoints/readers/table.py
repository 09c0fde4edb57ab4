"""The ways in which trainers save. A new one is a `read_index`, and a row in `READERS`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.checkpoints.readers import dcp, deepspeed, unsharded, verl
from tensorkiln.checkpoints.readers.stored import Index
from tensorkiln.checkpoints.sources import SourceFiles, names_in


@dataclass(frozen=True)
class Reader:
    files: re.Pattern[str]
    """A folder with any such file is one of its checkpoints, finished or not."""
    read_index: Callable[[Path, SourceFiles], Index]
    """Raises `NotWholeError` where a file is missing or cut."""
    why_unsaved: Callable[[Path, list[str]], str | None] = lambda folder, names: None
    """From the folder and the names in it. None once the trainer has finished the save."""


DCP = Reader(re.compile(r"\.metadata|.*\.distcp"), dcp.read_index, dcp.why_unsaved)
UNSHARDED = Reader(re.compile("|".join(map(re.escape, unsharded.FILES))), unsharded.read_index)
# The first that knows a file of the folder is taken.
READERS = [
    DCP,
    Reader(verl.RANK_FILE, verl.read_index, verl.why_unsaved),
    Reader(deepspeed.STATE_FILE, deepspeed.read_index, deepspeed.why_unsaved),
    UNSHARDED,
]


def reader_of(folder: Path) -> Reader | None:
    names = names_in(folder)
    return next((one for one in READERS if any(map(one.files.fullmatch, names))), None)


def read_index(folder: Path, sources: SourceFiles) -> Index:
    """A folder that was pruned meanwhile gives `FileNotFoundError`."""
    return (reader_of(folder) or DCP).read_index(folder, sources)
