"""Giving the tokenizer a bounded amount of text at a time."""

import re
from collections.abc import Iterable, Iterator

_BATCH_CHARACTERS = 1 << 17
_LONGEST_WORD = 1 << 14
# A template may trim a text or look at its ending, and tokens merge with what follows.
_OTHER_END = 64
_SPACE = re.compile(r"(?<=\S)\s")


def in_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        if batch and size + len(text) > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text)
    if batch:
        yield batch


def excerpts(text: str, window: int, limit: int, *, from_end: bool) -> Iterator[str]:
    """Ever longer parts from one end, up to `limit` characters. The last may be `text` itself."""
    size = 0
    while size < limit:
        size = min(max(window, 2 * size + 1), limit)
        # Cut between words: how a word is split can depend on all of it.
        reach = min(size + _LONGEST_WORD, limit)
        near = text[: -reach - 1 : -1] if from_end else text[:reach]
        size = space.start() if (space := _SPACE.search(near, size)) else reach
        if size + _OTHER_END >= len(text):
            yield text
            return
        yield text[:_OTHER_END] + text[-size:] if from_end else text[:size] + text[-_OTHER_END:]
