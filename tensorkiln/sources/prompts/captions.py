"""The captions of picture datasets, as records of an id and the prompt cells."""

import json
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tensorkiln.core.files.members import Member
from tensorkiln.core.files.names import MEDIA_SUFFIXES, printable
from tensorkiln.core.files.sources import SourceFile
from tensorkiln.core.wording import some
from tensorkiln.sources.formats.nested import Entry, Layout, read_entries
from tensorkiln.sources.formats.parquet import is_parquet, media_column, row_id
from tensorkiln.sources.formats.tars import TarMember, read_samples
from tensorkiln.sources.media.lists import ID_COLUMN, PATH_COLUMNS
from tensorkiln.sources.prompts.settings import PromptSettings
from tensorkiln.tables import (
    ABSENT,
    BadRow,
    Column,
    MissingColumnError,
    Notice,
    Record,
    TableError,
    as_id,
    as_text,
    limits,
    read_table,
)
from tensorkiln.tables.records import Item
from tensorkiln.tables.text import open_text

_IN_A_TAR = ("txt", "caption", "text", "prompt")
ZERO_BYTES = "the text has zero bytes, as a crash while writing leaves them. Write it again."


def tar_captions(path: Path, settings: PromptSettings) -> Iterator[Item]:
    """A sample's caption is a member with that ending, or else that key of its JSON."""
    samples, without = read_samples(path), []
    columns: list[tuple[str, ...]] = [(name,) for name in settings.prompt_column] or [_IN_A_TAR]
    notices: set[Notice] = set()
    with path.open("rb") as file:
        for key, parts in samples.items():
            try:
                cells = [_cell(file, parts, names, settings, notices) for names in columns]
                if any(cell is not None for cell in cells):
                    yield Record(0, [as_id(key), *cells])
                else:
                    without.append(key)
            except ValueError as error:
                yield BadRow(0, f"the sample {key!r}: {error}")
    if len(without) == len(samples) and not _may_have_none(settings):
        wanted = " or ".join(name for names in columns for name in names)
        problem = f"no sample has a member or a JSON key called {wanted}."
        raise TableError(path, 0, f"{problem} Name the captions with --prompt-column.")
    yield from sorted(notices)
    if settings.id_column:
        yield Notice("--id-column is not used for a tar: the id is the sample's key.")
    if pictures := [key for key in without if any(map(_is_media, samples[key]))]:
        yield Notice(f"these samples have no caption: {some(pictures)}.")


def _may_have_none(settings: PromptSettings) -> bool:
    has_default = settings.dataset and settings.dataset.default is not None
    return bool(has_default) and not settings.prompt_column


def _is_media(ending: str) -> bool:
    return f".{ending}".endswith(MEDIA_SUFFIXES)


def _cell(
    file: BinaryIO,
    parts: dict[str, TarMember],
    names: tuple[str, ...],
    settings: PromptSettings,
    notices: set[Notice],
) -> object:
    ending = next((one for one in (*map(str.lower, names), "json") if one in parts), None)
    if ending is None:
        return None
    part = parts[ending]
    try:
        if part.size > limits.MAX_ROW_CHARACTERS:
            raise limits.too_long(Path(part.name), 0)
        with open_text(Member(part.name, part.read(file)), settings.encoding) as source:
            notices.update(source.notices)
            text = source.file.read()
        if "\0" in text:
            raise ValueError(ZERO_BYTES)
        if ending != "json":
            return as_text(text.rstrip("\r\n"), "caption")
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = error.problem if isinstance(error, TableError) else str(error)
        if isinstance(error, json.JSONDecodeError | RecursionError):
            problem = f"not valid JSON ({problem}). Fix or remove it."
        raise ValueError(f"{printable(part.name)} at byte {part.start:,}: {problem}") from None
    found = (fields.get(name) for name in names) if isinstance(fields, dict) else iter(())
    return next((cell for cell in found if cell is not None), None)


def table_captions(
    file: SourceFile, settings: PromptSettings, prompts: list[Column]
) -> Iterator[Item]:
    """Each row under the id that its picture has, whether a folder or the table lists that."""
    wanted = settings.dataset and settings.dataset.media_column
    holds_them = is_parquet(file.location) and media_column(file.path, wanted)
    names = [] if holds_them else [wanted] if wanted else PATH_COLUMNS
    columns = [ID_COLUMN, *(Column((name,), required=False) for name in names)]
    for item in _rows(file.path, [*columns, *prompts], settings):
        if not isinstance(item, Record):
            yield item
            continue
        id, *cells = item.values[: len(columns)]
        path = next((one.strip() for one in cells if isinstance(one, str) and one.strip()), None)
        if path and file.below is not None:
            if posixpath.isabs(path):
                path = posixpath.relpath(path, file.path.parent)
            id = posixpath.normpath(posixpath.join(posixpath.dirname(file.below), path))
        elif id is ABSENT and not (id := row_id(file, item.line) if holds_them else path):
            yield BadRow(item.line, "the row names no picture. Give it an id or a file_name.")
            continue
        yield Record(item.line, [id, *item.values[len(columns) :]])


def _rows(path: Path, columns: list[Column], settings: PromptSettings) -> Iterator[Item]:
    try:
        yield from read_table(path, columns, settings.encoding)
    except MissingColumnError:  # raised before any row
        if not _may_have_none(settings):
            raise
        yield Notice("it has no column of captions. If it does, name that with --prompt-column.")


def nested_captions(path: Path, layout: Layout, settings: PromptSettings) -> Iterator[Item]:
    entries = read_entries(path, layout, settings.encoding)
    items = _kohya(entries, settings) if layout == "kohya" else _coco(entries, settings)
    empty = True
    for item in items:
        empty = empty and not isinstance(item, Record)
        yield item
    if empty and not _may_have_none(settings):
        wanted = some(settings.prompt_column or ["caption"])
        problem = f"it is in {layout}'s format, and no entry has {wanted}."
        raise TableError(path, 0, f"{problem} Name the captions with --prompt-column.")
    if settings.id_column:
        yield Notice(f"--id-column is not used: this is {layout}'s format.")


def _kohya(entries: Iterator[Entry | BadRow | Notice], settings: PromptSettings) -> Iterator[Item]:
    without = []
    for entry in entries:
        if not isinstance(entry, Entry):
            yield entry
            continue
        cells = [entry.fields.get(name) for name in settings.prompt_column or ("caption", "tags")]
        if all(cell is None for cell in cells):
            without.append(entry.part)
            continue
        if not settings.prompt_column:  # as the trainer joins them
            given = [cell for cell in cells if cell not in (None, "")]
            texts = [cell for cell in given if isinstance(cell, str)]
            cells = [", ".join(texts)] if texts == given else given
        yield Record(entry.line, [entry.part, *cells])
    if without:
        yield Notice(f"these pictures have no caption: {some(without)}.")


def _coco(entries: Iterator[Entry | BadRow | Notice], settings: PromptSettings) -> Iterator[Item]:
    """A row is an annotation or, where captions are numbered, a picture with all of its own."""
    columns = settings.prompt_column or ["caption"]
    pictures: dict[str, tuple[int, object]] = {}
    captions: dict[str, tuple[int, list[Any]]] = {}
    shared: dict[str, int] = {}  # as when two files were joined
    for entry in entries:
        if not isinstance(entry, Entry):
            yield entry
        elif entry.part == "images":
            image, name = str(entry.fields.get("id")), entry.fields.get("file_name")
            if pictures.setdefault(image, (entry.line, name))[1] != name:
                shared[image] = entry.line
        elif not any(name in entry.fields for name in columns):
            yield BadRow(entry.line, f"the annotation has no {some(columns)}. Add it.")
        elif not settings.numbers_variants:
            yield Record(entry.line, [entry.fields.get("id"), entry.fields[columns[0]]])
        else:
            own = captions.setdefault(str(entry.fields.get("image_id")), (entry.line, []))[1]
            own += map(entry.fields.get, columns)
    for image, (line, texts) in captions.items():
        if image in shared:
            yield BadRow(shared[image], f"two images have the id {image}. Give each its own.")
        elif image in pictures:
            yield Record(line, [pictures.pop(image)[1] or image, *texts])
        else:
            yield BadRow(line, f"no image has the id {image}. Add it, or remove its annotations.")
    if not settings.numbers_variants:
        yield Notice(
            "the ids are the annotations'. For the ids of their pictures, pass --variants."
        )
    elif pictures:
        yield Notice(f"these pictures have no caption: {some(n for _, n in pictures.values())}.")
