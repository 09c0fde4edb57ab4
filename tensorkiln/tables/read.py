"""Choosing a file's reader."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from tensorkiln.tables.delimited import read_delimited
from tensorkiln.tables.json_rows import read_json
from tensorkiln.tables.records import Column, Item, Notice, TableError
from tensorkiln.tables.text import TextFile, open_text

TEXT_READERS: dict[str, Callable[[TextFile, Sequence[Column]], Iterator[Item]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": partial(read_delimited, usual=","),
    ".tsv": partial(read_delimited, usual="\t"),
}
TABLE_SUFFIXES = (*TEXT_READERS, *(f"{suffix}.gz" for suffix in TEXT_READERS), ".parquet")

NO_ROWS = "there are no rows. Add some, or leave the file out."


def format_suffix(path: Path) -> str:
    """`.csv` for `a.CSV.gz`."""
    _, dot, suffix = path.name.lower().removesuffix(".gz").rpartition(".")
    return dot and dot + suffix


def read_table(
    path: Path, columns: Sequence[Column], encoding: str | None = None
) -> Iterator[Item]:
    """Yield each row as a `Record` or a `BadRow`, and a `Notice` for each guess made.

    Raises `TableError` where the rest of the file cannot be read, or it has no rows.
    """
    empty = True
    for item in _items(path, columns, encoding):
        empty = empty and isinstance(item, Notice)
        yield item
    if empty:
        raise TableError(path, 0, NO_ROWS)


def _items(path: Path, columns: Sequence[Column], encoding: str | None) -> Iterator[Item]:
    suffix = format_suffix(path)
    if suffix == ".parquet":
        from tensorkiln.tables.parquet import read_parquet  # pyarrow is slow to import

        yield from read_parquet(path, columns)
        return
    with open_text(path, encoding) as source:
        yield from source.notices
        if suffix not in TEXT_READERS:
            remedy = "End it in .jsonl, .json, .csv, .tsv, .parquet or, for plain lines, .txt."
            raise TableError(path, 0, f"the name does not say the format. {remedy}")
        yield from TEXT_READERS[suffix](source, columns)
