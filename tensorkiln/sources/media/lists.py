"""Files that name pictures: tables, COCO's captions and kohya's metadata."""

import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tensorkiln.core.files.names import MEDIA_SUFFIXES, Kind, kind_by_name
from tensorkiln.core.files.paths import absolute, as_path, in_bucket
from tensorkiln.core.files.sources import SourceFile
from tensorkiln.core.fingerprint import stamp
from tensorkiln.core.s3 import inputs
from tensorkiln.sources.formats.nested import Entry, Layout, nested_layout, read_entries
from tensorkiln.sources.formats.parquet import cell_bytes, row_id
from tensorkiln.sources.media.settings import MediaSourceSettings
from tensorkiln.tables import (
    ABSENT,
    BadRow,
    Column,
    Notice,
    Record,
    TableError,
    as_id,
    as_text,
    read_table,
)
from tensorkiln.tables.records import place

ID_COLUMN = Column(("id",), required=False)
_KINDS: tuple[Kind, ...] = ("image", "video")
_FILE_NAME = "file_name"  # Hugging Face's image folders
PATH_COLUMNS = [*_KINDS, _FILE_NAME]


class MediaFile(NamedTuple):
    id: str
    kind: Kind
    path: str
    origin: str
    """The list, folder or file that the user named."""
    line: int = 0

    @property
    def place(self) -> str:
        return place(self.origin, self.line) if self.line else self.path


Listed = MediaFile | BadRow | Notice


def read_list(file: SourceFile, settings: MediaSourceSettings) -> Iterator[Listed]:
    if layout := nested_layout(file.path, settings.encoding):
        return _nested(file.path, layout, settings)
    return _table(file.path, settings)


def paths_in_parquet(file: SourceFile, column: str, root: Path | None) -> Iterator[Listed]:
    """Of a file that holds pictures, the rows that only name one."""
    for item in read_table(file.path, [ID_COLUMN, Column((column,))]):
        if isinstance(item, Record) and (name := path_in_cell(item.values[1])):
            id = row_id(file, item.line) if item.values[0] is ABSENT else item.values[0]
            yield _listed(file.path, item.line, id, name, root or file.path.parent)


def path_in_cell(cell: object) -> object:
    return isinstance(cell, dict) and cell_bytes(cell) is None and cell.get("path")


def _table(table: Path, settings: MediaSourceSettings) -> Iterator[Listed]:
    names = [settings.media_column] if settings.media_column else PATH_COLUMNS
    columns = [Column((name,), required=False) for name in names]
    has_paths = False
    for item in read_table(table, [ID_COLUMN, *columns], settings.encoding):
        if not isinstance(item, Record):
            yield item
        elif any(isinstance(cell, dict | bytes) for cell in item.values[1:2]):
            problem = "it holds pictures in a form that is not read. Save them as files."
            raise TableError(table, 0, problem)
        else:
            has_paths = has_paths or any(cell is not ABSENT for cell in item.values[1:])
            yield _row(table, item, names, settings.media_root or table.parent)
    if not has_paths:
        # Read again with the column required, for one error that lists the table's headings.
        list(read_table(table, [Column(tuple(names), option="--media-column")], settings.encoding))


def _row(table: Path, record: Record, names: Sequence[str], root: Path) -> Listed:
    id, *cells = record.values
    cells = [cell.strip() if isinstance(cell, str) else cell for cell in cells]
    given = {
        n: cell for n, cell in zip(names, cells, strict=True) if cell not in (ABSENT, None, "")
    }
    if len(given) > 1:
        given.pop(_FILE_NAME, None)
    if len(given) != 1:
        wanted = repr(names[0]) if len(names) == 1 else "either 'image' or 'video'"
        return BadRow(record.line, f"a row needs a path under {wanted}. Give it just one.")
    ((column, name),) = given.items()
    kind = next((kind for kind in _KINDS if kind == column), None)
    return _listed(table, record.line, name if id is ABSENT else id, name, root, kind)


def _nested(path: Path, layout: Layout, settings: MediaSourceSettings) -> Iterator[Listed]:
    if settings.media_column:
        yield Notice(f"--media-column is not used: this is {layout}'s format.")
    root, names_in = settings.media_root, cache(_media_by_stem)
    for entry in read_entries(path, layout, settings.encoding):
        if not isinstance(entry, Entry):
            yield entry
        elif layout == "kohya":  # a key is a path, or a name without its extension
            whole = os.path.join(root or path.parent, entry.part)
            named = whole.lower().endswith(MEDIA_SUFFIXES)
            found = [] if named else names_in(os.path.dirname(whole)).get(Path(whole).name, [])
            if len(found) > 1:
                yield BadRow(entry.line, f"its key fits {' and '.join(found)}. Keep one of them.")
            else:
                name = entry.part + (os.path.splitext(found[0])[1] if found else "")
                yield _listed(path, entry.line, entry.part, name, root or path.parent)
        elif entry.part == "images":
            given = entry.fields.get(_FILE_NAME)
            root = root or _coco_root(path, str(given))
            yield _listed(path, entry.line, given, given, root or path.parent)


def _media_by_stem(folder: str) -> dict[str, list[str]]:
    stems: dict[str, list[str]] = {}
    if in_bucket(folder):
        names = inputs.names_below(f"{folder}/", deep=False)
    else:
        names = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
    for name in sorted(names):
        if name.lower().endswith(MEDIA_SUFFIXES):
            stems.setdefault(os.path.splitext(name)[0], []).append(name)
    return stems


def _coco_root(path: Path, name: str) -> Path | None:
    """`annotations/captions_val2017.json` goes with `val2017/`."""
    here, split = as_path(absolute(path)).parent, path.name.split(".")[0].rpartition("_")[2]
    bases = [base for top in (here, here.parent) for base in (top, top / "images")]
    folders = [*(base / split for base in bases), *bases]
    return next((folder for folder in folders if stamp(folder / name)), None)


def _listed(
    origin: Path, line: int, id: object, name: object, root: Path, kind: Kind | None = None
) -> Listed:
    try:
        text = as_text(name, "path")
        if "://" in text.removeprefix("s3://") or "\0" in text:
            raise ValueError(f"{text[:80]!r} is not a path. Download the file, and give its path.")
        path = text if in_bucket(text) else str(as_path(absolute(root)) / text)
        path = absolute(path) if in_bucket(path) else path  # a bucket knows no `..`
        return MediaFile(as_id(id), kind or kind_by_name(text), path, absolute(origin), line)
    except ValueError as error:
        return BadRow(line, str(error))
