"""A cell as text or as an id. A `ValueError` says what is wrong with it, and the remedy."""

import uuid

from tensorkiln.tables.limits import MAX_ID_CHARACTERS
from tensorkiln.tables.records import OR_NAME_ENCODING

RESERVED_IDS = {"": "the empty prompt", "__metadata__": "the safetensors format"}


def as_text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"the {what} is {_kind(value)}, not text. Write it as a string.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(_broken_character(ord(value[error.start]), what)) from None
    return value


def as_id(value: object) -> str:
    if type(value) is int or type(value) is uuid.UUID:
        value = str(value)
    name = as_text(value, "id")
    if name in RESERVED_IDS:
        raise ValueError(
            f"the id {name!r} is reserved for {RESERVED_IDS[name]}. Give the row another id."
        )
    if len(name) > MAX_ID_CHARACTERS:
        raise ValueError(
            f"the id has {len(name):,} characters, and the limit is {MAX_ID_CHARACTERS:,}. "
            "Shorten it."
        )
    return name


def _kind(value: object) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool | int | float):
        return str(value).lower()[:40]
    if isinstance(value, dict | tuple):
        return "an object"
    return "a list" if isinstance(value, list) else f"of type {type(value).__name__}"


def _broken_character(code: int, what: str) -> str:
    half = f"half of a surrogate pair (\\u{code:x})"
    # Files are decoded with `surrogateescape`, which turns a stray byte into one of these.
    if 0xDC80 <= code <= 0xDCFF:
        return (
            f"the {what} has a byte that the file's encoding lacks (0x{code & 0xFF:x}), or {half}. "
            f"Save the file as valid UTF-8{OR_NAME_ENCODING}."
        )
    return f"the {what} has {half}, as when an emoji is cut in two. Remove or complete it."
