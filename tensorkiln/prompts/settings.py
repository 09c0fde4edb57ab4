"""Which prompt files to read, and how. Light enough for `--help` and for sensors."""

import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field, field_validator

from tensorkiln.core.settings import RowSettings
from tensorkiln.core.sources import SourceFile, find_files
from tensorkiln.tables import TABLE_SUFFIXES

SUFFIXES = (*TABLE_SUFFIXES, ".txt", ".txt.gz")


class PromptSettings(RowSettings):
    prompts: list[Path] = Field(min_length=1)
    """Files (JSONL, JSON, CSV, TSV, Parquet, text), folders or globs that hold the prompts."""
    overrides: list[Path] = Field(default_factory=list)
    """Files whose rows replace the text of the same ids in the prompt files."""
    variants: bool = False
    """A row may hold a list of captions. Every caption gets the id `<id>#<k>`."""
    id_column: str | None = None
    """The column of ids. By default `id`, or else the id comes from the text's hash."""
    prompt_column: list[str] = Field(default_factory=list)
    """The column of prompts. By default `prompt`, `caption` or `text`. Several give variants."""
    encoding: str | None = None
    """The encoding of files with no byte order mark. By default UTF-8, or else Windows-1252."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is not None:
            try:
                "a".encode(name)
            except (LookupError, UnicodeError):
                raise ValueError(
                    f"{name!r} is not a text encoding. Try utf-8, cp1252, gb18030 or shift_jis."
                ) from None
        return name

    @property
    def numbers_variants(self) -> bool:
        return self.variants or len(self.prompt_column) > 1


def prompt_files(settings: PromptSettings) -> list[Path]:
    """Every file whose stamp matters."""
    main, overrides = find_prompt_files(settings)
    return [file.path for file in (*main, *overrides)]


def find_prompt_files(settings: PromptSettings) -> tuple[list[SourceFile], list[SourceFile]]:
    """The main files and the overrides. An override inside a main folder is only an override."""
    main, overrides = _find(settings.prompts), _find(settings.overrides)
    if overrides:
        taken = {os.path.abspath(file.location) for file in overrides}
        main = [file for file in main if os.path.abspath(file.location) not in taken] or main
    return main, overrides


def is_caption(file: SourceFile) -> bool:
    return file.below is not None and file.below.lower().endswith((".txt", ".txt.gz"))


def _find(paths: Sequence[Path]) -> list[SourceFile]:
    files = find_files(paths, SUFFIXES)
    # Dataset downloaders write `1.json` beside `1.txt`: it describes that sample, and is no table.
    sidecars = {file.location for file in files if file.below and file.below.endswith(".json")}
    if sidecars:
        sidecars &= {
            file.location.removesuffix(".txt") + ".json" for file in files if is_caption(file)
        }
    return [file for file in files if file.location not in sidecars]
