"""JSON files that are one object: COCO's captions and kohya's metadata."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tensorkiln.tables import BadRow, Notice, TableError
from tensorkiln.tables.json_values import Stream
from tensorkiln.tables.read import format_suffix
from tensorkiln.tables.text import open_text

Layout = Literal["COCO", "kohya"]

_KOHYA_KEYS = {"caption", "tags", "train_resolution", "image_size"}
_COCO_KEYS = {"images": {"id", "file_name"}, "annotations": {"image_id"}}
_MEMBERS_LOOKED_AT = 100


class Entry(NamedTuple):
    line: int
    part: str
    """`images` or `annotations` in COCO, and the picture's key in kohya's metadata."""
    fields: dict[str, Any]


def nested_layout(path: Path, encoding: str | None = None) -> Layout | None:
    """By the start of the file. None for anything else, such as a table's first row."""
    if format_suffix(path) != ".json":
        return None
    with suppress(TableError), open_text(path, encoding) as source:
        stream, objects, captioned = Stream(path, source.file), True, False
        for _, key in islice(stream.members(), _MEMBERS_LOOKED_AT):
            if key in _COCO_KEYS and stream.peek() == "[":
                for _, element in stream.elements():
                    if _COCO_KEYS[key] <= (_fields(element) or {}).keys():
                        return "COCO"
                objects = False
            else:
                fields = _fields(stream.value())
                objects &= fields is not None
                captioned |= not _KOHYA_KEYS.isdisjoint(fields or ())
        return "kohya" if objects and captioned else None
    return None


def read_entries(
    path: Path, layout: Layout, encoding: str | None = None
) -> Iterator[Entry | BadRow | Notice]:
    with open_text(path, encoding) as source:
        yield from source.notices
        stream = Stream(path, source.file)
        for line, key in stream.members():
            if layout == "kohya":
                yield _entry(line, key, stream.value())
            elif key in _COCO_KEYS and stream.peek() == "[":
                yield from (_entry(line, key, element) for line, element in stream.elements())
            else:
                stream.value()
        stream.require_end("object")


def _entry(line: int, part: str, value: object) -> Entry | BadRow:
    if (fields := _fields(value)) is None:
        return BadRow(line, "the entry is not a JSON object. Write it as the others are.")
    return Entry(line, part, fields)


def _fields(value: object) -> dict[str, Any] | None:
    return dict(value) if isinstance(value, tuple) else None
