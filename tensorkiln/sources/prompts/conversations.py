"""The columns of a table of conversations, and telling such a table from one of prompts."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from tensorkiln.core.files.sources import SourceFile
from tensorkiln.sources.formats.parquet import is_parquet
from tensorkiln.sources.prompts.messages import conversation_text, is_conversation, user_turn
from tensorkiln.sources.prompts.settings import PROMPT_NAMES, PromptSettings
from tensorkiln.tables import ABSENT, BadRow, Column, Notice, Record, TableError, read_table
from tensorkiln.tables.read import format_suffix
from tensorkiln.tables.records import Item, plain

NAMES = ("messages", "conversations", "conversation")
HOW = "pass --conversations, with an --out that holds no prompts"
_FORMATS = (".jsonl", ".ndjson", ".json", ".parquet")
# Trainers give these a meaning, so whoever has them may expect them to count.
_UNREAD = (
    *("completion", "documents", "chat_template_kwargs", "functions", "system_prompt"),
    *("chosen", "rejected", "image", "images"),
)
ALL_NAMES = (*NAMES, *PROMPT_NAMES, "tools", "system", *_UNREAD)


def optional_columns(names: Iterable[str]) -> list[Column]:
    return [Column((name,), required=False) for name in names]


def starts_with_a_conversation(files: Sequence[SourceFile], settings: PromptSettings) -> bool:
    """By the first row that can be read. One that has a prompt too is a prompt."""
    named = settings.prompt_column[:1]
    columns = optional_columns(named or (*NAMES, *PROMPT_NAMES))
    for file in files:
        if format_suffix(file.path) not in _FORMATS:
            return False
        with suppress(TableError, OSError):  # reading it will say so
            for item in read_table(file.path, columns, settings.encoding):
                if not isinstance(item, Record):
                    continue
                given = _given(named or (*NAMES, *PROMPT_NAMES), item.values)
                prompts = [cell for name, cell in given.items() if named or name not in NAMES]
                return bool(given) and all(map(is_conversation, prompts))
    return False


def as_conversations(
    items: Iterator[Item], file: SourceFile, named: Sequence[str]
) -> Iterator[Item]:
    """Each record has an id, the `named` columns and `ALL_NAMES`. It gets their texts."""
    typed, told, taken = is_parquet(file.location), set[str](), set(map(plain, named))
    for item in items:
        if not isinstance(item, Record):
            yield item
            continue
        id, *cells = item.values
        chosen, given = cells[: -len(ALL_NAMES)], _given(ALL_NAMES, cells[-len(ALL_NAMES) :])
        tools, system = given.pop("tools", None), given.pop("system", None)
        try:
            if chosen:
                given = {name: cell for name, cell in given.items() if plain(name) not in taken}
                lists = list(map(_messages, named, chosen))
            else:
                name = _only_column(given)
                lists = [_messages(name, given.pop(name))]
            texts = [conversation_text(one, tools, system, typed=typed) for one in lists]
        except ValueError as error:
            yield BadRow(item.line, str(error))
            continue
        for name in sorted(given.keys() - told):
            told.add(name)
            yield Notice(f"the column {name!r} is not used: it is no part of the messages.")
        yield Record(item.line, [id, *texts])


def as_user_turns(items: Iterator[Item]) -> Iterator[Item]:
    """For captions and lists of prompts among conversations."""
    for item in items:
        if not isinstance(item, Record):
            yield item
            continue
        id, *cells = item.values
        try:
            texts = [conversation_text(user_turn(one), None, None, typed=False) for one in cells]
            yield Record(item.line, [id, *texts])
        except ValueError as error:
            yield BadRow(item.line, str(error))


def without_conversations(items: Iterator[Item]) -> Iterator[Item]:
    """Each record ends with the columns `NAMES`, which a cache of prompts only names."""
    told, nothing = False, [ABSENT] * len(NAMES)
    for item in items:
        if isinstance(item, Record):
            cells = item.values[-len(NAMES) :]
            del item.values[-len(NAMES) :]
            if not told and cells != nothing and (given := _given(NAMES, cells)):
                told, name = True, next(iter(given))
                yield Notice(f"the column {name!r} is not used. To read it, {HOW}.")
        yield item


def _given(names: Sequence[str], cells: Sequence[object]) -> dict[str, object]:
    pairs = zip(names, cells, strict=True)
    return {name: cell for name, cell in pairs if cell is not ABSENT and cell is not None}


def _only_column(given: dict[str, object]) -> str:
    found = [name for name in NAMES if name in given] or [n for n in PROMPT_NAMES if n in given]
    if not found:
        raise ValueError("the row has no 'messages'. Add them, or name them with --prompt-column.")
    if len(found) > 1:
        raise ValueError(
            f"the row has both {found[0]!r} and {found[1]!r}. Choose one with --prompt-column."
        )
    return found[0]


def _messages(column: str, cell: object) -> object:
    """A text may be a prompt, or messages as JSON, which is how a CSV has them."""
    name = plain(column)
    if not isinstance(cell, str) or name in NAMES:
        return cell
    return cell if name not in PROMPT_NAMES and cell.lstrip().startswith("[") else user_turn(cell)
