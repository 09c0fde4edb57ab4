"""The mask covers what the assistant wrote and its end of turn, or the row is refused."""

import functools
import json

import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tensorkiln.text.chats.template import UnusableChat
from tensorkiln.text.chats.tokens import ChatTokenizer, token_mask
from tensorkiln.text.recipes.recipe import Recipe
from tests.conversations.chats import (
    CHATS,
    REWRITING,
    TOOLS,
    VERBATIM,
    call,
    expected_tokens,
    pieces,
    said,
)
from tests.tiny import make_tokenizer

RECIPE = Recipe("chat", 4096, "tail", "float32", special_tokens="none", conversations=True)
TWO_TURNS = [said("user", "a"), said("assistant", "b"), said("user", "b"), said("assistant", " c ")]

# Few words, so that roles often say the same, and among them the template's own.
words = ["yes", " ", "\n", "猫", "assistant", "<|im_start|>assistant\n", "<|im_end|>", '"']
texts = st.lists(st.sampled_from(words), max_size=4).map("".join)
calls = st.lists(st.builds(call, at=st.sampled_from(["yes", '"猫\n'])), min_size=1, max_size=2)
thinking = st.builds("<think>\n{}\n</think>\n{}".format, texts.filter(str.strip), texts)
assistant = st.just("assistant")
others = st.builds(said, st.sampled_from(["user", "tool", "system"]), texts)
plain = st.builds(said, assistant, texts | thinking)
rich = st.builds(said, assistant, texts, reasoning_content=texts) | st.builds(
    said, assistant, texts | thinking, tool_calls=calls
)


@functools.cache
def tokenizers(template):
    return make_tokenizer(template), ChatTokenizer(make_tokenizer(template), RECIPE)


def encode(template, messages, tools=None):
    return tokenizers(template)[1](json.dumps({"tools": tools, "messages": messages}))


def written(template, messages):
    chat = encode(template, messages)
    own = [id for id, is_own in zip(chat.ids, chat.assistant_mask, strict=True) if is_own]
    return tokenizers(template)[0].decode(own)


@settings(max_examples=200)
@given(st.lists(others | plain | rich, min_size=1, max_size=6), st.sampled_from([None, TOOLS]))
@example([said("user", "a"), said("assistant", "<think>\n\n</think>\nb")], None)
def test_where_the_template_rewrites_earlier_turns(messages, tools):
    chat = encode(REWRITING, messages, tools)
    expected = expected_tokens(tokenizers(REWRITING)[0], messages, tools)
    assert (chat.ids, chat.assistant_mask.tolist()) == expected


@settings(max_examples=100)
@given(st.lists(others | plain, min_size=1, max_size=6))
def test_where_the_template_keeps_every_character(messages):
    chat = encode(VERBATIM, messages)
    expected = expected_tokens(tokenizers(VERBATIM)[0], messages, rewriting=False)
    assert (chat.ids, chat.assistant_mask.tolist()) == expected


def test_rendering_turn_by_turn_would_be_caught():
    tokenizer, messages = tokenizers(REWRITING)[0], CHATS["quoted"]
    ids, mask = expected_tokens(tokenizer, messages)

    def length(count, **options):
        return len(tokenizer.apply_chat_template(messages[:count], **options)["input_ids"])

    spans = [range(length(n, add_generation_prompt=True), length(n + 1) - 1) for n in (2, 4)]
    assert [any(at in span for span in spans) for at in range(len(ids))] != mask
    assert written(REWRITING, messages) == (
        "Hello.<|im_end|><think>\nAgain\n</think>\nHello.<|im_end|>"
    )


@pytest.mark.hub
def test_with_a_real_tokenizer_that_merges():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ours = ChatTokenizer(tokenizer, RECIPE)
    marked = VERBATIM.replace(
        "{{ m.content }}<|im_end|>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>"
        "{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '' }}",
    )

    @settings(max_examples=60)
    @given(st.lists(others | plain, max_size=5))
    def agrees_with_generation_markers(turns):
        messages = [said("system", "Hi"), *turns]
        chat = ours(json.dumps({"messages": messages}))
        expected = tokenizer.apply_chat_template(
            messages, chat_template=marked, return_assistant_tokens_mask=True
        )
        assert tokenizer.decode(chat.ids) == "".join(
            t for t, _ in pieces(messages, rewriting=False)
        )
        assert chat.ids == expected["input_ids"]
        assert chat.assistant_mask.tolist() == expected["assistant_masks"]

    agrees_with_generation_markers()


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (VERBATIM.replace("m.content", "m.content | trim"), "b<|im_end|>c<|im_end|>"),
        (VERBATIM.replace("{% if add_generation_prompt %}", "{% if 1 %}"), None),
        (VERBATIM + "<pad>", None),
        (VERBATIM.replace("{% if add_generation_prompt %}", "{% if 0 %}"), None),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}", "b c "),
        (
            "{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]{% else %}"
            "{{ m.content }}{{ '<pad>' if loop.last else '<|im_end|>' }}{% endif %}{% endfor %}",
            "b<|im_end|> c <pad>",
        ),
    ],
    ids=["trims", "always prompts", "ends the text", "never prompts", "no token", "two ends"],
)
def test_other_ways_of_templates(template, expected):
    assert written(template, TWO_TURNS) == (expected or "b<|im_end|> c <|im_end|>")


def test_what_the_generation_prompt_fills_in_is_the_templates():
    template = REWRITING.replace("assistant\\n' }}", "assistant\\n<think>\\n' }}")
    assert written(template, CHATS["quoted"]) == "Hello.<|im_end|>Again\n</think>\nHello.<|im_end|>"


def test_a_template_that_looks_at_how_a_user_begins():
    template = VERBATIM.replace("{{ m.role }}", "{{ 'tool' if m.content[0] == '!' else m.role }}")
    assert written(template, [said("user", "!b"), said("assistant", "b")]) == "b<|im_end|>"


@pytest.mark.parametrize("key", ["reasoning", "thinking"])
def test_thinking_and_arguments_take_the_templates_form(key):
    as_text = {"function": {"name": "sky", "arguments": '{"at":"Oslo"}'}}
    messages = [said("user", "a"), said("assistant", "", tool_calls=[as_text], **{key: "Hm"})]
    expected = '<think>\nHm\n</think>\n<call>sky{"at": "Oslo"}</call><|im_end|>'
    assert written(REWRITING, messages) == expected
    assert not encode(REWRITING, messages).left_out


@pytest.mark.parametrize(
    ("template", "messages", "why"),
    [
        (VERBATIM.replace("m.content", "m.content | upper"), TWO_TURNS, "changes the text"),
        (VERBATIM.replace("m.content", "m.content[:2]"), TWO_TURNS, "changes the text"),
        (VERBATIM.replace("m.content", "m.content * 2"), TWO_TURNS, "repeats message 2"),
        (VERBATIM.replace("in messages", "in messages[-2:]"), TWO_TURNS, "leaves out message 2"),
        (
            VERBATIM.replace("in messages", "in messages[:2]").replace(
                "<|im_end|>", "{{ messages[2].content ~ m.thinking if m.thinking }}<|im_end|>"
            ),
            [said("user", "a"), said("assistant", "b", thinking="c"), said("tool", "d")],
            "mixes message 2",
        ),
        (VERBATIM, [said("user", "a"), said("assistant", "qzj7m0x9jzq")], "changes the text"),
        (REWRITING, [said("assistant", "", tool_calls=[call(a="<|im_end|>")])], "an end of turn"),
        ("{{ raise_exception('Roles must alternate') }}", TWO_TURNS, "Roles must alternate"),
    ],
)
def test_no_mask_is_guessed(template, messages, why):
    with pytest.raises(UnusableChat, match=why):
        encode(template, messages)


def test_what_the_template_passes_over_is_named():
    messages = [said("user", "a", name="Ann"), *CHATS["tools"][2:], said("user", "b", thinking="c")]
    assert encode(REWRITING, messages, TOOLS).left_out == {"the key 'name'"}
    keys = {f"the key {key!r}" for key in ("name", "tools", "tool_calls", "thinking")}
    assert encode(VERBATIM, messages, TOOLS).left_out == keys


def test_the_last_thinking_is_named_if_it_goes():
    stripping = VERBATIM.replace("m.content", "m.content.split('</think>')[-1]")
    messages = [said("user", "a"), said("assistant", "<think>b</think>c")]
    assert encode(stripping, messages).left_out == {"the last answer's thinking"}
    assert not encode(stripping, messages + TWO_TURNS).left_out


def test_thinking_under_two_keys():
    def thought(other):
        answer = said("assistant", "b", reasoning_content="Hm", thinking=other)
        return written(REWRITING, [said("user", "a"), answer])

    assert thought("") == thought("Hm") == "<think>\nHm\n</think>\nb<|im_end|>"
    with pytest.raises(UnusableChat, match="message 2 has different thinking"):
        thought("Oh")


def test_tokens_at_the_edge_of_a_turn():
    assert token_mask("A: hi", [(0, 2), (2, 5)], [(3, 5)]).tolist() == [False, True]
    assert token_mask("<a>\n hi", [(0, 5), (5, 7)], [(4, 7)]).tolist() == [False, True]
    assert token_mask("a  b", [(0, 0), (0, 1), (2, 2), (3, 4)], [(1, 4)]).tolist() == [0, 0, 1, 1]
