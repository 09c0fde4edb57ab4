"""What a reader is asked for, and what it yields."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tensorkiln.core.errors import InputError
from tensorkiln.core.wording import some

ABSENT = object()
"""The value of an optional column that the file, or this row of it, does not have."""

OR_NAME_ENCODING = ", or name its encoding with --encoding"
"""The end of a remedy. A command without that flag cuts it off."""


class Record(NamedTuple):
    line: int
    """Where the row starts, from 1. In Parquet, the row's number."""
    values: list[object]
    """One for each column asked for."""


class BadRow(NamedTuple):
    """A row that cannot be read, while the rows after it can."""

    line: int
    problem: str


class Notice(NamedTuple):
    """A guess about the file that the user should hear of."""

    message: str


Item = Record | BadRow | Notice


def place(file: Path | str, line: int) -> str:
    if not line:
        return str(file)
    return f"{file}, {'row' if str(file).lower().endswith('.parquet') else 'line'} {line}"


class TableError(InputError):
    """The file cannot be read any further. `line` is 0 where the whole file is at fault."""

    def __init__(self, path: Path, line: int, problem: str) -> None:
        super().__init__(f"{place(path, line)}: {problem}")
        self.line = line
        self.problem = problem


class MissingColumnError(TableError):
    """The file lacks a required column."""


@dataclass(frozen=True)
class Column:
    names: tuple[str, ...]
    """What it may be called. Case, spaces, dashes and underscores do not count."""
    required: bool = True
    option: str = ""
    """The flag that chooses this column, for remedies."""
    hint: str = ""
    """It follows the remedy where the column is missing."""

    def __str__(self) -> str:
        *others, last = map(repr, self.names)
        return f"{', '.join(others)} or {last}" if others else last

    def matches(self, header: Sequence[str]) -> list[int]:
        wanted = {plain(name) for name in self.names}
        found = [index for index, name in enumerate(header) if plain(name) in wanted]
        if len(self.names) == 1:
            return [index for index in found if header[index] == self.names[0]] or found
        return found

    def find(self, header: Sequence[str], path: Path, line: int) -> int | None:
        found = self.matches(header)
        if len(found) > 1:
            rivals = [header[index] for index in found]
            can_choose = self.option and len(set(rivals)) > 1
            remedy = f"Choose one with {self.option}." if can_choose else "Keep only one."
            problem = f"{len(found)} columns could be the {self.names[0]}: {some(rivals)}."
            raise TableError(path, line, f"{problem} {remedy}")
        return found[0] if found else None

    def missing(
        self, header: Sequence[str], path: Path, line: int, remedy: str = ""
    ) -> MissingColumnError:
        if not remedy and self.option:
            remedy = f"Name the column with {self.option}, or add that heading."
        seen = some((name[:40] for name in header), 12) or "none"
        remedy = remedy or "Rename the one that is meant."
        problem = f"no column is called {self} (found: {seen}). {remedy}{self.hint}"
        return MissingColumnError(path, line, problem)


def plain(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def near_misses(columns: Sequence[Column], header: Sequence[str]) -> Iterator[Notice]:
    """An optional `id` that is absent beside an `image_id` was probably meant to be that."""
    for column in columns:
        if column.option and not column.required and not column.matches(header):
            last_words = [
                re.split(r"[\s_-]|(?<=[a-z])(?=[A-Z])", name.strip())[-1] for name in header
            ]
            if near := [header[index] for index in column.matches(last_words)]:
                yield Notice(
                    f"no column is called {column}. If {some(near)} is meant, "
                    f"name it with {column.option}."
                )


def locate(
    columns: Sequence[Column], header: Sequence[str], path: Path, line: int
) -> list[int | None]:
    """Each column's position in a header that holds for the whole file."""
    positions = [column.find(header, path, line) for column in columns]
    for column, position in zip(columns, positions, strict=True):
        if position is None and column.required:
            raise column.missing(header, path, line)
    return positions
