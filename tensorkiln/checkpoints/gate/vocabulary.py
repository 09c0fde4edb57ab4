"""The tokens for which a loaded model has no embedding."""

from contextlib import suppress
from typing import Any, NamedTuple

_CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]


class PastVocabulary(NamedTuple):
    needed: list[str]
    """Those that plain text, a plain chat or the end of an answer has."""
    others: list[str]


def tokens_past_vocabulary(model: Any, tokenizer: Any) -> PastVocabulary:
    """Some are harmless: Gemma 3 has an image token past its text model's vocabulary."""
    if tokenizer is None:
        return PastVocabulary([], [])
    rows = None
    with suppress(NotImplementedError):
        rows = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if rows is None:
        return PastVocabulary([], [])
    past = {number: token for token, number in tokenizer.get_vocab().items() if number >= rows}
    if not past:
        return PastVocabulary([], [])
    used = {*tokenizer.encode("Hello"), tokenizer.eos_token_id}
    with suppress(Exception):  # there is no template, or it wants another kind of chat
        for chat in (_CHAT[:1], _CHAT):
            used |= set(
                tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            )
    return PastVocabulary(
        [past[number] for number in sorted(past.keys() & used)],
        [past[number] for number in sorted(past.keys() - used)],
    )
