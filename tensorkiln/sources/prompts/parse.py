"""One prompt file -> its rows, and what is wrong with it."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from itertools import product

from tensorkiln.core.files.sources import SourceFile, why_unreadable
from tensorkiln.sources.formats.nested import nested_layout
from tensorkiln.sources.formats.parquet import is_parquet, media_columns, row_id
from tensorkiln.sources.formats.tars import is_tar
from tensorkiln.sources.prompts import conversations
from tensorkiln.sources.prompts.captions import (
    ZERO_BYTES,
    nested_captions,
    table_captions,
    tar_captions,
)
from tensorkiln.sources.prompts.messages import is_conversation
from tensorkiln.sources.prompts.settings import (
    PROMPT_NAMES,
    PromptSettings,
    folder_caption,
    is_caption,
    is_plain_text,
    without_suffix,
)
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
from tensorkiln.tables.read import NO_ROWS
from tensorkiln.tables.records import Item
from tensorkiln.tables.text import open_text

_COUNTED_BAD_ROWS = 10_000
_USUAL_ID = Column(("id",))
_CAPTION = Column(PROMPT_NAMES, option="--prompt-column")
_PROMPT = replace(_CAPTION, hint=f" If it holds messages, {conversations.HOW}.")
UNUSED_COLUMN = "{} is not used: the file has no such column, so the usual one was read."
_GAVE_UP = "reading stopped here, after too many bad rows."
_LIKE_A_TABLE = Notice(
    "read as one prompt a line, though it starts like a table. If it is one, end its name in "
    ".jsonl, .csv or .tsv."
)
_SEVERAL_LINES = Notice(
    "a text file in a folder is one caption, and this one has several lines. If it is a list "
    "with one prompt a line, name the file itself or use a glob such as 'folder/*.txt'."
)
_SEVERAL_CAPTIONS = Notice(
    "its lines are read as one caption. If each is a caption of its own, pass --caption-lines."
)
_FROM_FOLDER = Notice("it has no caption file, so the words of its folder's name are its caption.")
_NOT_THE_PICTURES = (
    "the ids come from the texts. For the ids of their pictures, pass --id-column {}."
)


class Kind(IntEnum):
    NAMED = 0
    HASHED = 1
    """A prompt whose id comes from its text."""
    NOTICE = 2
    BAD_ROW = 3
    BAD_FILE = 4
    """The file cannot be read to its end, so none of its rows count."""
    FATAL = 5
    """A problem that skipping cannot get round."""


Finding = tuple[Kind, int, str, int, str]
"""Kind, line, id, variant (-1 for none), and the prompt or the message."""


def text_id(text: str) -> str:
    """Trainers store these ids, so this function can never change."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def parse(file: SourceFile, settings: PromptSettings, *, override: bool) -> Iterator[Finding]:
    """Stops early once the run is sure to fail, so that a wrong file is refused quickly."""
    patience = settings.max_skipped + _COUNTED_BAD_ROWS
    # Without its overrides, a run would put the old texts back.
    bad_file = Kind.FATAL if override else Kind.BAD_FILE
    try:
        for finding in _findings(_items(file, settings, override), settings):
            if finding[0] is Kind.BAD_ROW and (patience := patience - 1) < 0:
                yield Kind.FATAL, finding[1], "", -1, _GAVE_UP
                return
            yield finding
    except TableError as error:
        # A caption file is one row.
        yield Kind.BAD_ROW if is_caption(file) else bad_file, error.line, "", -1, error.problem
    except OSError as error:
        yield bad_file, 0, "", -1, why_unreadable(error)


def _findings(items: Iterator[Item], settings: PromptSettings) -> Iterator[Finding]:
    numbered, dataset = settings.numbers_variants, settings.dataset
    # Repeats within a file are dropped here, so that later runs need not copy its other texts.
    hashes: set[str] = set()
    has_ids = False
    counts = Counter[str]()  # a dataset may list a picture once for each of its captions
    for item in items:
        if isinstance(item, Record):
            name, *cells = item.values
            try:
                if dataset and not (cells := [one for one in cells if one is not None]):
                    continue  # its picture has no caption, which the set reports
                texts = _texts(cells, settings)
                if dataset and dataset.lines:
                    texts = [line for text in texts for line in _lines(text)]
                if name is not ABSENT:
                    kind, name = Kind.NAMED, as_id(name)
                else:
                    kind = Kind.HASHED
                    name = text_id(texts[0] if len(texts) == 1 else json.dumps(texts))
            except ValueError as error:
                yield Kind.BAD_ROW, item.line, "", -1, str(error)
                continue
            if kind is Kind.NAMED:
                has_ids = True
            elif name in hashes and not has_ids:
                continue
            else:
                hashes.add(name)
            for variant, text in enumerate(texts, counts[name]):
                yield kind, item.line, name, variant if numbered else -1, text
            if dataset:
                counts[name] += len(texts)
        elif isinstance(item, BadRow):
            yield Kind.BAD_ROW, item.line, "", -1, item.problem
        else:
            yield Kind.NOTICE, 0, "", -1, item.message


def _lines(text: str) -> list[str]:
    return [line for line in re.split(r"[\r\n]", text) if line.strip()] or [text]


def _texts(cells: Sequence[object], settings: PromptSettings) -> list[str]:
    texts = []
    for cell in cells:
        if not isinstance(cell, list):
            texts.append(as_text(cell, "prompt"))
        elif is_conversation(cell):
            remedy = " Write each caption as a string." if settings.dataset else _PROMPT.hint
            raise ValueError(f"the prompt is a list of objects, not text.{remedy}")
        elif not settings.variants:
            raise ValueError(
                "the prompt is a list, not text. Pass --variants to keep each caption."
            )
        elif not cell:
            raise ValueError("the list of captions is empty. Add one, or remove the row.")
        else:
            texts += [as_text(caption, "caption") for caption in cell]
    return texts


def _items(file: SourceFile, settings: PromptSettings, override: bool) -> Iterator[Item]:
    if (texts := _other_than_a_table(file, settings, override)) is not None:
        return conversations.as_user_turns(texts) if settings.conversations else texts
    if settings.dataset:
        return table_captions(file, settings, _named_columns(settings) or [_CAPTION])
    rows = _table_of_pictures(file, settings, override)
    if settings.conversations:
        return conversations.as_conversations(rows, file, settings.prompt_column)
    return conversations.without_conversations(rows)


def _other_than_a_table(
    file: SourceFile, settings: PromptSettings, override: bool
) -> Iterator[Item] | None:
    if words := folder_caption(file):
        items: list[Item] = [
            _FROM_FOLDER,
            Record(0, [os.path.splitext(file.below or "")[0], words]),
        ]
        return iter(items)
    if is_caption(file):
        return _caption(file, settings)
    if is_tar(file.location):
        return tar_captions(file.path, settings)
    if layout := nested_layout(file.path, settings.encoding):
        return nested_captions(file.path, layout, settings)
    if is_plain_text(file):
        if override:
            problem = "an override needs ids, and a list of prompts has none. Use JSONL or CSV."
            raise TableError(file.path, 0, problem)
        return _one_a_line(file, settings)
    return None


def _table_of_pictures(
    file: SourceFile, settings: PromptSettings, override: bool
) -> Iterator[Item]:
    """`--id-column` may name the pictures themselves, to give each caption its picture's id."""
    columns = list(media_columns(file.path)) if is_parquet(file.location) else []
    by_picture = settings.id_column in columns and not override
    if by_picture:
        settings = settings.model_copy(update={"id_column": None})
    elif not columns and file.path.name.lower().startswith("metadata."):
        columns = ["file_name"]
    for item in _table(file, settings, override):
        if columns and isinstance(item, Record) and item.values[0] is ABSENT:
            if by_picture:
                item.values[0] = row_id(file, item.line)
            else:
                yield Notice(_NOT_THE_PICTURES.format(columns[0]))
                columns = []
        yield item


def _table(file: SourceFile, settings: PromptSettings, override: bool) -> Iterator[Item]:
    required = override or bool(settings.id_column)
    ids = [Column((settings.id_column or "id",), required, "--id-column")]
    usual = [] if settings.conversations else [_PROMPT]
    further = conversations.optional_columns(
        conversations.ALL_NAMES if settings.conversations else conversations.NAMES
    )
    named = _named_columns(settings) or usual
    prompts = [named]
    if override:  # often written by another tool than the main files, and with the usual names
        ids.append(_USUAL_ID)
        prompts.append(usual)
    errors = []
    for id_column, prompt_columns in product(ids, prompts):
        try:
            columns = [id_column, *prompt_columns, *further]
            yield from read_table(file.path, columns, settings.encoding)
            if settings.id_column and id_column is _USUAL_ID:
                yield Notice(UNUSED_COLUMN.format("--id-column"))
            if settings.prompt_column and prompt_columns is not named:
                yield Notice(UNUSED_COLUMN.format("--prompt-column"))
            return
        except MissingColumnError as error:  # raised before any row
            errors.append(error)
    raise errors[0]


def _named_columns(settings: PromptSettings) -> list[Column]:
    return [Column((name,), option="--prompt-column") for name in settings.prompt_column]


def _one_a_line(file: SourceFile, settings: PromptSettings) -> Iterator[Item]:
    empty = True
    with open_text(file.path, settings.encoding) as source:
        yield from source.notices
        for number, line in enumerate(source.lines(), 1):
            text = line.rstrip("\r\n").removeprefix("\ufeff")
            if not text or text.isspace():
                continue
            if empty and _starts_a_table(text[: limits.MAX_HEADER_CHARACTERS]):
                yield _LIKE_A_TABLE
            empty = False
            yield BadRow(number, ZERO_BYTES) if "\0" in text else Record(number, [ABSENT, text])
    if empty:
        raise TableError(file.path, 0, NO_ROWS)


def _starts_a_table(line: str) -> bool:
    return line.startswith('{"') or bool(_PROMPT.matches(re.split("[\t,;]", line)))


def _caption(file: SourceFile, settings: PromptSettings) -> Iterator[Item]:
    with open_text(file.path, settings.encoding) as source:
        yield from source.notices
        text = source.file.read(limits.MAX_ROW_CHARACTERS + 1)
    if len(text) > limits.MAX_ROW_CHARACTERS:
        raise limits.too_long(file.path, 1)
    text = text.rstrip("\r\n")
    if ("\n" in text or "\r" in text) and not (settings.dataset and settings.dataset.lines):
        yield _SEVERAL_CAPTIONS if settings.dataset else _SEVERAL_LINES
    name = without_suffix(file.below or "")
    yield BadRow(1, ZERO_BYTES) if "\0" in text else Record(1, [name, text])
