"""The base of every settings class. One class gives a command's flags and its project keys."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeInt,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tensorkiln.core.files.paths import any_path, local_path, output_path, workplace
from tensorkiln.core.fingerprint import changed_at

Dtype = Literal["bfloat16", "float16", "float32"]
Device = Literal["auto", "cpu", "cuda"]
# Those that may be in a bucket.
_PATH_FIELDS: dict[str, Callable[[Path], Path]] = {
    **dict.fromkeys(["prompts", "overrides", "media", "media_root", "data"], any_path),
    **dict.fromkeys(["out", "caches"], output_path),
    **dict.fromkeys(["out_dir", "output_root"], lambda path: workplace(output_path(path))),
}


class Settings(BaseModel):
    """A field's docstring is its help text. Paths in a project file are relative to that file."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _as_people_write_them(cls, given: object) -> object:
        """Take a key with dashes, as its flag has, and a lone value for a list."""
        if not isinstance(given, dict):
            return given
        tidy = {}
        for key, value in given.items():
            name = str(key).replace("-", "_")
            field = cls.model_fields.get(name)
            if field is None or name in tidy:
                name = key
            elif isinstance(value, str | int) and _is_list(field.annotation):
                value = [value]
            if name in tidy:
                raise ValueError(f"{name} is given twice, once with dashes")
            tidy[name] = value
        return tidy

    @field_validator("*")
    @classmethod
    def _usable_paths(cls, value: object, info: ValidationInfo) -> object:
        usable = _PATH_FIELDS.get(info.field_name or "", local_path)
        if isinstance(value, list):
            return [usable(one) if isinstance(one, Path) else one for one in value]
        return usable(value) if isinstance(value, Path) else value


class RowSettings(Settings):
    """For whatever reads rows, of which a few may be bad."""

    on_error: Literal["fail", "skip"] = "fail"
    """Whether a bad row stops the run, or is left out and listed."""
    max_skipped: NonNegativeInt = 100
    """The most rows that `--on-error skip` may leave out."""
    _cutoff: float | None = PrivateAttr(None)

    @property
    def cutoff(self) -> float | None:
        """Files that changed after this time are left as the last plan found them."""
        return self._cutoff

    def is_busy(self, stamp: str | None) -> bool:
        return self._cutoff is not None and changed_at(stamp) > self._cutoff


def invalid_fields(error: ValidationError) -> list[str]:
    """A line for each problem, after the name of its field."""
    return [
        ": ".join(filter(None, [".".join(map(str, problem["loc"])), fault_of(problem)]))
        for problem in error.errors()
    ]


def fault_of(problem: Mapping[str, Any]) -> str:
    """pydantic's message, without the words that it puts before one of ours."""
    return str(problem["msg"]).removeprefix("Value error, ")


def _is_list(annotation: object) -> bool:
    """A list, or an optional one."""
    members = get_args(annotation) if get_origin(annotation) is UnionType else [annotation]
    return {get_origin(member) for member in members if member is not NoneType} == {list}


def with_key_hint(message: str, settings: Settings) -> str:
    """For a project's user, to whom a remedy's flag is a key of the entry."""
    flags = re.findall(r"(?<!\S)--([a-z][\w-]*)", message)
    keys = {flag: flag.replace("-", "_") for flag in flags}
    hints = [
        f"--{flag} is the key {key}"
        for flag, key in keys.items()
        if (field := type(settings).model_fields.get(key)) and not field.exclude
    ]
    return f"{message}\nIn the project file, {' and '.join(hints)}." if hints else message
