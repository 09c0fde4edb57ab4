"""CSV and TSV: the header, wherever it is, says which delimiter the file has."""

import csv
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from tensorkiln.tables import limits
from tensorkiln.tables.quoting import uses_quoting
from tensorkiln.tables.records import (
    ABSENT,
    BadRow,
    Column,
    Item,
    Notice,
    Record,
    TableError,
    locate,
    near_misses,
)
from tensorkiln.tables.text import TextFile

_DELIMITERS = ",\t;|"
_SPACES_KEPT = Notice(
    "the spaces after the delimiters are kept, as part of the cells. Remove them if they are not."
)


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    spaced: bool
    """Typed as `id, prompt`."""


def read_delimited(source: TextFile, columns: Sequence[Column], usual: str) -> Iterator[Item]:
    """`usual` is the delimiter that the suffix suggests, for a header with a single name."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_CHARACTERS))
    candidates = list(_candidates(source, usual))
    if not candidates:
        return
    header = max(candidates, key=lambda candidate: _fit(candidate, columns))
    positions = locate(columns, header.names, source.path, header.line)
    yield from _doubts_about_title(header, candidates)
    yield from near_misses(columns, header.names)

    quoted = True
    if header.delimiter == "\t":
        quoted, notice = uses_quoting(islice(source.lines(), header.line - 1, None), header.line)
        if notice:
            yield notice
    # Spreadsheets pad rows, the header too, with empty cells on the right.
    width = max(index for index, name in enumerate(header.names) if name.strip()) + 1
    watch_spaces = header.spaced
    for row in _rows(source, header, quoted):
        if isinstance(row, BadRow):
            yield row
            continue
        line, cells = row
        if not any(map(str.strip, cells)) or (width > 1 and _repeats(header, cells)):
            continue
        if watch_spaces and any(cell.startswith(" ") for cell in cells[1:]):
            watch_spaces = False
            yield _SPACES_KEPT
        if width <= len(cells) <= len(header.names) and not any(cells[width:]):
            yield Record(line, [ABSENT if at is None else cells[at] for at in positions])
        else:
            yield BadRow(line, _wrong_width(len(cells), width, header.delimiter))


def _candidates(source: TextFile, usual: str) -> Iterator[_Header]:
    for number, line in enumerate(islice(source.lines(), limits.MAX_TITLE_LINES + 1), 1):
        for delimiter in dict.fromkeys(usual + _DELIMITERS):
            start = line[: limits.MAX_HEADER_CHARACTERS]
            names = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True))
            if _filled(names):
                yield _Header(number, delimiter, names, f"{delimiter} " in line)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _fit(candidate: _Header, columns: Sequence[Column]) -> tuple[int, int, int, int]:
    found = [column for column in columns if column.matches(candidate.names)]
    required = sum(column.required for column in found)
    return required, len(found), -candidate.line, _filled(candidate.names)


def _doubts_about_title(header: _Header, candidates: list[_Header]) -> Iterator[Notice]:
    """Lines as wide as the header may be the rows of a file that has no header."""
    if any(
        above.line < header.line
        and above.delimiter == header.delimiter
        and _filled(above.names) >= _filled(header.names)
        for above in candidates
    ):
        yield Notice(
            f"line {header.line} was taken as the header, and what is above it as a title. "
            "If those lines are rows, put a header above them."
        )


def _repeats(header: _Header, cells: list[str]) -> bool:
    """Joining files with `cat` repeats the header."""
    return (
        len(cells) == len(header.names)
        and cells[1].strip() == header.names[1].strip()
        and [cell.strip('\ufeff" ') for cell in cells] == [name.strip() for name in header.names]
    )


def _rows(
    source: TextFile, header: _Header, quoted: bool
) -> Iterator[tuple[int, list[str]] | BadRow]:
    reader = csv.reader(
        islice(source.lines(), header.line, None),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    while True:
        line = header.line + reader.line_num + 1
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error:
            remedy = 'Put quotes around the whole cell, and write each quote inside it as "".'
            if header.line + reader.line_num > line:
                # Nothing says where the next row starts, so this is more than one bad row.
                problem = f"a quote opens here and is not closed at a cell's end. {remedy}"
                raise TableError(source.path, line, problem) from None
            yield BadRow(line, f"a quoted cell is cut short, or has text after its end. {remedy}")


def _wrong_width(found: int, width: int, delimiter: str) -> str:
    if found < width:
        return (
            f"fewer cells ({found}) than the header ({width}). Check that the row is complete, "
            "and put quotes around a cell that holds a line break."
        )
    return (
        f"more cells ({found}) than the header ({width}). "
        f"Put quotes around a cell that holds {delimiter!r}."
    )
