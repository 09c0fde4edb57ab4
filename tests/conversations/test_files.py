"""However a dataset spells a conversation, it is the same row."""

import csv
import io
import json
from pathlib import Path

import pyarrow.json
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln.core.errors import InputError
from tensorkiln.sources.prompts.messages import conversation_text
from tests.conversations.chats import SYSTEM, TOOLS, call, said, write_chats
from tests.prompts.conftest import _in_tmp_path, read, write  # noqa: F401

HI = [said("user", "Hi"), said("assistant", "Hello")]
CALLING = [
    *(SYSTEM, said("user", "Rain?"), said("assistant", "", tool_calls=[call(at="Oslo")])),
    *(said("tool", "dry"), said("assistant", "", tool_calls=[call(days=2)])),
]
SHAREGPT = [
    {"from": "human", "value": "Rain?"},
    {"from": "function_call", "value": json.dumps(call(at="Oslo")["function"])},
    {"from": "observation", "value": "dry"},
    {"from": "gpt", "value": None, "tool_calls": [call(days=2)["function"]]},
]


def rows(*files, **options):
    return {id: json.loads(row.source) for id, row in read(*files, **options).rows.items()}


def jsonl(**chats):
    return write_chats(Path("chats.jsonl"), chats)


def test_every_spelling_gives_the_same_text():
    table = [{"id": "parquet", "messages": CALLING, "tools": TOOLS}]
    lines = io.BytesIO(json.dumps(table[0]).encode())  # older pyarrows sort a dictionary's keys
    pq.write_table(pyarrow.json.read_json(lines), "a.parquet")
    with open("b.csv", "w", newline="") as file:
        cells = ["csv", json.dumps(CALLING), json.dumps(TOOLS)]
        csv.writer(file).writerows([["id", "messages", "tools"], cells])
    in_parts = [said("user", [{"type": "text", "text": part} for part in ("Ra", "in?")])]
    file = jsonl(
        plain={"messages": CALLING, "tools": TOOLS},
        sharegpt={"conversations": SHAREGPT, "system": SYSTEM["content"], "tools": cells[2]},
        parts={"Messages": [SYSTEM, *in_parts, *CALLING[2:]], "tools": TOOLS},
    )
    found = read("a.parquet", "b.csv", file).rows
    assert len(found) == 5
    expected = json.dumps({"tools": TOOLS, "messages": CALLING})
    assert {row.source for row in found.values()} == {expected}


@pytest.mark.parametrize("key", ["parameters", "args", "input"])
def test_arguments_under_another_name(key):
    given = said("assistant", "", tool_calls=[{"name": "sky", key: {"at": "Oslo"}}])
    assert rows(jsonl(a=[given])) == {"a": {"messages": CALLING[2:3]}}


def test_pictures_and_preferences_beside_messages_are_named(caplog):
    read(jsonl(a={"messages": HI, "images": ["a.png"], "chosen": HI[1]}))
    assert "the column 'images' is not used" in caplog.text
    assert "the column 'chosen' is not used" in caplog.text


def test_a_null_argument_in_json_is_kept():
    messages = [said("assistant", "", tool_calls=[call(at=None)])]
    assert rows(jsonl(a=messages)) == {"a": {"messages": messages}}


def test_rows_without_ids_and_overrides_and_pairs():
    write("a.jsonl", 2 * (json.dumps({"messages": HI}) + "\n"))
    assert list(rows("a.jsonl")) == ["2a7d4689cd5e0862d9a9e91b73833569"]
    newer = write_chats(Path("new.jsonl"), {"a": CALLING})
    assert rows(jsonl(a=HI), overrides=[newer])["a"]["messages"] == CALLING
    pairs = rows(
        jsonl(a={"chosen": HI, "rejected": json.dumps(CALLING)}),
        prompt_column=["chosen", "rejected"],
    )
    assert pairs == {"a#0": {"messages": HI}, "a#1": {"messages": CALLING}}


def test_a_prompt_among_conversations_is_a_users_turn():
    found = rows(jsonl(a=HI, b={"prompt": "Hi"}), write("more.txt", "Hi\n"))
    assert list(found.values()).count({"messages": HI[:1]}) == 2
    with pytest.raises(InputError, match=r"line 2: the row has no 'prompt'.*pass --conversations"):
        read(jsonl(a={"prompt": "Hi"}, b=HI))
    assert rows("chats.jsonl", conversations=True)["b"] == {"messages": HI}


def test_a_row_with_both_is_a_prompt_and_the_other_column_is_named(caplog):
    file = jsonl(a={"prompt": "Hi", "messages": HI})
    assert read(file).rows["a"].source == "Hi"
    assert "the column 'messages' is not used. To read it, pass --conversations" in caplog.text
    assert rows(file, conversations=True) == {"a": {"messages": HI}}
    assert "the column 'prompt' is not used" in caplog.text


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ([], "has no messages"),
        (["Hi"], "message 1 is not an object"),
        ([HI[0], {"content": "a"}], "message 2 has no role"),
        ([said("narrator", "a")], "the role 'narrator'"),
        ([said("user", None)], "has no content"),
        ([said("user", 7)], "the content of message 1 is 7"),
        ([said("user", "\ud83d")], "surrogate"),
        ([said("user", [{"type": "image"}])], "a part that is not text"),
        ([said("user", "a", tool_calls=[call()])], "its role is user"),
        ([said("assistant", "", tool_calls=[{"function": {}}])], "has no name"),
        ({"messages": "Hi"}, "not valid JSON"),
        ({"messages": HI, "tools": ["sky"]}, "a tool is not an object"),
        ({"messages": [SYSTEM], "system": "Other."}, "the system message differ"),
        ({"messages": HI, "conversations": HI}, "has both"),
        ({"turns": HI}, "has no 'messages'"),
    ],
)
def test_a_bad_row_is_named_with_its_place(row, problem):
    with pytest.raises(InputError, match=f"chats.jsonl, line 2: .*{problem}"):
        read(jsonl(good=HI, bad=row))
    assert list(rows("chats.jsonl", on_error="skip")) == ["good"]


keys = st.sampled_from(["role", "from", "content", "value", "tool_calls", "function", "name"])
leaves = st.sampled_from([None, 1, "", "user", "gpt", "function_call", "[]", '{"name": "f"}'])
values = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=4
)
roles = st.fixed_dictionaries({"role": leaves, "content": leaves})
messages = st.builds(dict.__or__, roles, st.dictionaries(keys, values, max_size=2))


@settings(max_examples=150)
@given(st.lists(messages, min_size=1, max_size=2), st.booleans())
def test_any_value_is_refused_or_settles(cell, typed):
    try:
        text = conversation_text(cell, None, None, typed=typed)
    except ValueError:
        return
    again = conversation_text(json.loads(text)["messages"], None, None, typed=False)
    assert again == text
