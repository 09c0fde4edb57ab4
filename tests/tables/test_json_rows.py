import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.tables import (
    ABSENT,
    BadRow,
    MissingColumnError,
    Record,
    TableError,
    json_values,
    limits,
)


@given(
    rows=st.lists(st.tuples(st.integers(), st.text(), st.floats()), min_size=1, max_size=5),
    window=st.integers(1, 40),
    escaped=st.booleans(),
)
def test_an_array_is_read_alike_wherever_the_window_cuts_it(read, rows, window, escaped):
    objects = [{"id": name, "prompt": text, "more": [score, None]} for name, text, score in rows]
    content = json.dumps(objects, indent=1, ensure_ascii=escaped).replace("\n", "\r\n")
    with mock.patch.object(json_values, "_CHUNK_CHARACTERS", window):
        items = read("a.json", content)
    assert items == [Record(2 + 8 * n, [name, text]) for n, (name, text, _) in enumerate(rows)]


def test_the_content_decides_between_lines_and_an_array(read):
    expected = [Record(1, [ABSENT, "fox"])]
    assert read("a.json", '{"text": "fox"}\n') == expected
    assert read("a.jsonl", '[{"text": "fox"}]') == expected
    assert read("a.json", '["fox"]') == expected


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ('{"prompt": "a fo', "not valid JSON"),
        ('{"prompt": "a"} {"prompt": "b"}', "Extra data"),
        ('"just text"', "not a JSON object"),
        ('{"id": 1}', "has no 'prompt' or 'text'"),
        ('{"text": "rate limit exceeded"}', "earlier rows have 'prompt'"),
        pytest.param('{"id": ' + "1" * 5000 + "}", "too many digits", id="digits"),
        pytest.param("[" * 100_000, "nested more than", id="endless nesting"),
    ],
)
def test_a_bad_line_spares_the_others(read, row, words):
    _, bad, last = read("a.jsonl", f'{{"prompt": "a"}}\n{row}\n\ufeff{{"Prompt": "z"}}\n')
    assert bad.line == 2
    assert words in bad.problem
    assert last == Record(3, [ABSENT, "z"])


@pytest.mark.parametrize("wrap", ["{}", "[{}]"])
@pytest.mark.parametrize(("extra", "kind"), [(0, Record), (1, BadRow)])
def test_nesting_is_limited_where_stated(read, wrap, extra, kind):
    inner = limits.MAX_NESTING - 1 + extra
    row = '{"prompt": "[[", "x": ' + "[" * inner + "]" * inner + "}"
    assert [type(item) for item in read("a.json", wrap.format(row))] == [kind]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('[\n{"prompt": "a"},\n{"prompt": "b', "line 3: not valid JSON"),
        ('[\n{"prompt": "a"}\n', "line 3: .*never ends"),
        ('[{"prompt": "a"}\n{"prompt": "b"}]', "line 2: .*expected ','"),
        ('[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2: there is more after"),
        ('{\n  "a": "fox"\n}', "spans several lines"),
        ('{"prompt": "a", "prompt": "b"}', "line 1: .*Keep only one"),
        ('{"text": "a"}\n{"text": "a", "prompt": "b"}', "line 2: .*Choose one with --column"),
    ],
)
def test_broken_or_ambiguous_json_is_refused(read, content, words):
    with pytest.raises(TableError, match=words):
        read("a.json", content)


def test_a_wrong_key_is_one_problem_but_a_bad_first_row_is_only_a_row(read):
    with pytest.raises(MissingColumnError, match="found: 'words'"):
        read("a.jsonl", '{"words": "a"}\n' * 500)
    items = read("a.jsonl", '{"error": "timeout"}\n{"prompt": "a"}\n')
    assert [type(item) for item in items] == [BadRow, Record]
