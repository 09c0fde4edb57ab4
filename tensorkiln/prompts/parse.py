"""One prompt file -> its rows, and what is wrong with it."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import product

from tensorkiln.core.sources import SourceFile
from tensorkiln.prompts.settings import PromptSettings, is_caption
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
from tensorkiln.tables.read import NO_ROWS, format_suffix
from tensorkiln.tables.records import Item
from tensorkiln.tables.text import open_text

_COUNTED_BAD_ROWS = 10_000
_USUAL_ID = Column(("id",))
_PROMPT = Column(("prompt", "caption", "text"), option="--prompt-column")
_ZERO_BYTES = "the text has zero bytes, as a crash while writing leaves them. Write it again."
_LIKE_A_TABLE = Notice(
    "read as one prompt a line, though it starts like a table. If it is one, end its name in "
    ".jsonl, .csv or .tsv."
)
_SEVERAL_LINES = Notice(
    "a .txt file in a folder is one caption, and this one has several lines. If it is a list "
    "with one prompt a line, name the file itself or use a glob such as 'folder/*.txt'."
)


class Kind(IntEnum):
    NAMED = 0
    HASHED = 1
    """A prompt whose id comes from its text."""
    NOTICE = 2
    BAD_ROW = 3
    BAD_FILE = 4
    """A problem that skipping rows cannot get round."""


Finding = tuple[Kind, int, str, int, str]
"""Kind, line, id, variant (-1 for none), and the prompt or the message."""


def text_id(text: str) -> str:
    """Trainers store these ids, so this function can never change."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def parse(file: SourceFile, settings: PromptSettings, *, override: bool) -> Iterator[Finding]:
    """Stops early once the run is sure to fail, so that a wrong file is refused quickly."""
    patience = settings.max_skipped + _COUNTED_BAD_ROWS
    line = 0
    try:
        for finding in _findings(_items(file, settings, override), settings):
            line = finding[1]
            if finding[0] is Kind.BAD_ROW and (patience := patience - 1) < 0:
                raise TableError(file.path, line, "reading stopped here, after too many bad rows.")
            yield finding
    except TableError as error:
        # A caption file is one row.
        yield Kind.BAD_ROW if is_caption(file) else Kind.BAD_FILE, error.line, "", -1, error.problem
    except PermissionError:
        yield Kind.BAD_FILE, 0, "", -1, "permission denied. Make the file readable."


def _findings(items: Iterator[Item], settings: PromptSettings) -> Iterator[Finding]:
    numbered = settings.numbers_variants
    # Repeats within a file are dropped here, so that later runs need not copy its other texts.
    hashes: set[str] = set()
    has_ids = False
    for item in items:
        if isinstance(item, Record):
            name, *cells = item.values
            try:
                texts = _texts(cells, settings.variants)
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
            for variant, text in enumerate(texts):
                yield kind, item.line, name, variant if numbered else -1, text
        elif isinstance(item, BadRow):
            yield Kind.BAD_ROW, item.line, "", -1, item.problem
        else:
            yield Kind.NOTICE, 0, "", -1, item.message


def _texts(cells: Sequence[object], variants: bool) -> list[str]:
    texts = []
    for cell in cells:
        if not isinstance(cell, list):
            texts.append(as_text(cell, "prompt"))
        elif not variants:
            raise ValueError(
                "the prompt is a list, not text. Pass --variants to keep each caption."
            )
        elif not cell:
            raise ValueError("the list of captions is empty. Add one, or remove the row.")
        else:
            texts += [as_text(caption, "caption") for caption in cell]
    return texts


def _items(file: SourceFile, settings: PromptSettings, override: bool) -> Iterator[Item]:
    if is_caption(file):
        return _caption(file, settings)
    if format_suffix(file.path) == ".txt":
        if override:
            problem = "an override needs ids, and a list of prompts has none. Use JSONL or CSV."
            raise TableError(file.path, 0, problem)
        return _one_a_line(file, settings)
    return _table(file, settings, override)


def _table(file: SourceFile, settings: PromptSettings, override: bool) -> Iterator[Item]:
    required = override or bool(settings.id_column)
    ids = [Column((settings.id_column or "id",), required, "--id-column")]
    named = [Column((name,), option="--prompt-column") for name in settings.prompt_column]
    prompts = [named or [_PROMPT]]
    if override:  # often written by another tool than the main files, and with the usual names
        ids.append(_USUAL_ID)
        prompts.append([_PROMPT])
    errors = []
    for id_column, prompt_columns in product(ids, prompts):
        try:
            yield from read_table(file.path, [id_column, *prompt_columns], settings.encoding)
            return
        except MissingColumnError as error:  # raised before any row
            errors.append(error)
    raise errors[0]


def _one_a_line(file: SourceFile, settings: PromptSettings) -> Iterator[Item]:
    empty = True
    with open_text(file.path, settings.encoding) as source:
        yield from source.notices
        for number, line in enumerate(source.lines(), 1):
            text = line.rstrip("\r\n").removeprefix("\ufeff")
            if not text.strip():
                continue
            if empty and (text.startswith('{"') or _PROMPT.matches(re.split("[\t,;]", text))):
                yield _LIKE_A_TABLE
            empty = False
            yield BadRow(number, _ZERO_BYTES) if "\0" in text else Record(number, [ABSENT, text])
    if empty:
        raise TableError(file.path, 0, NO_ROWS)


def _caption(file: SourceFile, settings: PromptSettings) -> Iterator[Item]:
    with open_text(file.path, settings.encoding) as source:
        yield from source.notices
        text = ""
        while more := source.file.read(1 << 16):
            text += more
            if len(text) > limits.MAX_ROW_CHARACTERS:
                raise limits.too_long(source.path, 1)
    text = text.rstrip("\r\n")
    if "\n" in text or "\r" in text:
        yield _SEVERAL_LINES
    name = re.sub(r"(?i)\.txt(\.gz)?\Z", "", file.below or "")
    yield BadRow(1, _ZERO_BYTES) if "\0" in text else Record(1, [name, text])
