"""A long text is tokenised from an excerpt, and keeps the tokens that the whole would give."""

import functools
import random
import shutil

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln import Cache
from tensorkiln.text import tokens
from tensorkiln.text.recipes.recipe import Recipe
from tests.tiny import CHAT_TEMPLATE

PIECES = [
    "a",
    "red",
    "fox",
    "foxes",
    "é",
    "猫",
    "1234567",
    ".",
    "aaaa",
    " ",
    " ",
    "  ",
    "\n",
    "<|im_end|>",
]


def text_of(seed, pieces, length):
    return "".join(random.Random(seed).choices(pieces, k=length))


@functools.cache
def trained(kind, side):
    make = getattr(tokenizers, kind)
    backend = make()
    backend.train_from_iterator(
        [text_of(seed, PIECES, 50) for seed in range(50)], vocab_size=320, show_progress=False
    )
    backend.add_special_tokens(["<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        truncation_side=side,
        chat_template=CHAT_TEMPLATE.replace("m.content", "m.content | trim"),
    )


@settings(max_examples=150)
@given(
    kind=st.sampled_from(
        ["ByteLevelBPETokenizer", "SentencePieceBPETokenizer", "BertWordPieceTokenizer"]
    ),
    side=st.sampled_from(["left", "right"]),
    template=st.sampled_from(["none", "chat", "draw {}s."]),
    truncate=st.sampled_from(["tail", "prompt"]),
    pieces=st.lists(st.sampled_from(PIECES), min_size=1, max_size=20),
    seed=st.integers(0, 9),
    length=st.integers(2000, 9000),
)
def test_an_excerpt_gives_the_tokens_of_the_whole(
    kind, side, template, truncate, pieces, seed, length
):
    text, recipe = text_of(seed, pieces, length), Recipe(template, 90, truncate, "float32")
    tokenizer = tokens.Tokenizer(trained(kind, side), recipe)
    [rendered] = tokenizer._render([text])
    if truncate == "tail":
        expected = trained(kind, side)(rendered, truncation=True, max_length=90).input_ids
    else:
        expected = tokenizer._kept(text, trained(kind, side)(rendered).input_ids).ids
    assert tokenizer(["a", text])[1].ids == expected


def test_the_tokenizer_never_sees_much_at_once(monkeypatch):
    seen, encode = [], tokens.Tokenizer._encode

    def counting(self, texts, **options):
        seen.append(sum(map(len, texts)))
        return encode(self, texts, **options)

    monkeypatch.setattr(tokens.Tokenizer, "_encode", counting)
    tokenizer = trained("ByteLevelBPETokenizer", "right")
    done = tokens.Tokenizer(tokenizer, Recipe("none", 77, "tail", "float32"))(
        ["a red fox " * 500_000, "猫" * 600_000, *["a red fox " * 300] * 200]
    )
    assert all(one.truncated and len(one.ids) == 77 for one in done)
    assert max(seen) < 150_000


@pytest.mark.parametrize("skip", [False, True])
def test_a_text_whose_tokens_lie_past_the_limit_is_refused(embed, tiny_model, tmp_path, skip):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    trained("BertWordPieceTokenizer", "right").save_pretrained(model)
    flags = ["--template", "none", "--max-length", 20, *["--on-error", "skip"] * skip]
    prompts = {"fox": "a fox", "blank": " " * 1_100_000 + "a red fox " * 50}
    run = embed(prompts, *flags, model=model, status=0 if skip else 2)
    assert "blank: it has 1,100,500 characters, and the first 1,000,000" in run.err
    assert not skip or list(Cache(tmp_path / "cache")) == ["", "fox"]
