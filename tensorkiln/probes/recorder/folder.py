"""A folder of snapshots that several processes add to, with no lock."""

import os
import re
from contextlib import suppress
from pathlib import Path

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.atomic import TEMPORARY_SUFFIX, sync, temporary_path
from tensorkiln.core.files.records import Json
from tensorkiln.probes.snapshots.layouts import LAYOUTS, RECORDED
from tensorkiln.probes.snapshots.recorded import Recorded, read_description, write_recorded

_UNFINISHED = ".unfinished"
_REMEDY = "Record into another folder, or give the recorder overwrite=True."


def snapshot_path(folder: Path, prompt_id: int) -> Path:
    return folder / f"prompt_{prompt_id:04d}.safetensors"


def saved_prompts(folder: Path) -> dict[int, Path]:
    matches = (re.search(LAYOUTS[RECORDED].prompt_id, name) for name in os.listdir(folder))
    return {int(match[1]): folder / match[0] for match in matches if match}


def require_same_options(folder: Path, options: Json) -> None:
    """A script that was edited and started again must not mix two kinds of snapshot."""
    if saved := saved_prompts(folder):
        path = saved[min(saved)]
        stored = _description(path)["options"]
        for name, value in options.items():
            if (then := stored.get(name)) != value:
                raise InputError(
                    f"{path} was recorded with {name}={then!r}, not {value!r}. {_REMEDY}"
                )


def require_same_text(path: Path, text: str) -> None:
    if path.exists() and (stored := _description(path)["prompt"]) != text:
        raise InputError(f"{path} holds the prompt {stored!r}, not {text!r}. {_REMEDY}")


def save(path: Path, about: Json, recorded: Recorded, *, overwrite: bool) -> None:
    unfinished = path.parent / _UNFINISHED
    unfinished.mkdir(exist_ok=True)
    temporary = unfinished / (path.stem + temporary_path(unfinished).name)
    try:
        description = write_recorded(temporary, about, recorded)
        try:
            sync(temporary)
            if overwrite or not _claim(temporary, path):
                _require_equal(path, description, overwrite)
                temporary.replace(path)  # even if equal, since the old file's data may be damaged
        except FileNotFoundError:  # another rank has just saved this prompt, and tidied up
            if not path.exists():
                raise
            _require_equal(path, description, overwrite)
        sync(path.parent)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)
    # What killed writers left. Those of other prompts may belong to ranks that are alive.
    for left in unfinished.glob(f"{path.stem}.*{TEMPORARY_SUFFIX}"):
        with suppress(OSError):
            left.unlink()


def _claim(temporary: Path, path: Path) -> bool:
    """Give the file its name unless that is taken. A rename would replace another rank's file."""
    try:
        os.link(temporary, path)
    except FileExistsError:
        return False
    except OSError:  # a file system without hard links
        if path.exists():
            return False
        temporary.replace(path)
    return True


def _require_equal(path: Path, description: Json, overwrite: bool) -> None:
    if not overwrite and _description(path) != description:
        raise InputError(
            f"{path} is already there, with other values, and was kept. Skip the prompts in "
            "recorder.done(), give each rank its own ids, or give the recorder overwrite=True."
        )


def _description(path: Path) -> Json:
    try:
        return read_description(path)
    except InputError as error:
        raise InputError(f"{path} {error}.") from None
