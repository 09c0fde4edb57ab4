"""What planning hands to the workers of a prompt cache. It is stored, so its keys stay."""

from typing import Any, TypedDict


class TextSetup(TypedDict):
    model: dict[str, Any]
    """The fields of a `ModelSource`."""
    files: dict[str, Any]
    """Those of a `ModelFiles`."""
    recipe: dict[str, Any]
    """Those of a `Recipe`."""
    fingerprint: dict[str, str]
    stamps: str
    width: int
    corrected: bool
    """Whether transformers corrects this tokenizer by its name."""
    asked: str
    """A digest of all that the recipe was settled from."""
    passed_over: list[str]
    """What is not applied, because the first release made this cache without it."""
