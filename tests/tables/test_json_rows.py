import json
import re
import shutil
import subprocess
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
        ('{"prompt": "a fo', "ends inside a string"),
        ('{"prompt": "a"} {"prompt": "b"}', "Extra data"),
        ('"just text"', "not a JSON object"),
        ('{"id": 1}', "has no 'prompt' or 'text'"),
        ('{"text": "rate limit exceeded"}', "earlier rows have 'prompt'"),
        pytest.param('{"id": ' + "1" * 5000 + "}", "too many digits", id="digits"),
        pytest.param("[" * 100_000, "nested too deeply", id="endless nesting"),
    ],
)
def test_a_bad_line_spares_the_others(read, row, words):
    _, bad, last = read("a.jsonl", f'{{"prompt": "a"}}\n{row}\n\ufeff{{"Prompt": "z"}}\n')
    assert bad.line == 2
    assert words in bad.problem
    assert last == Record(3, [ABSENT, "z"])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('[\n{"prompt": "a"},\n{"prompt": "b', "line 3: not valid JSON"),
        ('[\n{"prompt": "a"}\n', "line 3: .*never ends"),
        ('[{"prompt": "a"}\n{"prompt": "b"}]', "line 2: .*expected ','"),
        ('[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2: there is more after"),
        ('{\n  "a": "fox"\n}', "spans several lines"),
        pytest.param("[" * 100_000, "nested too deeply", id="endless nesting"),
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


NESTED = {"info": [{"id": 1}], "rows": [{"id": "7", "text": "a cat"}]}


@pytest.mark.skipif(not shutil.which("jq"), reason="jq is not installed")
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("whole", "remedy"),
    [(NESTED, "rows"), ({"7": "a cat"}, "entries")],
)
def test_the_remedy_for_rows_inside_one_object_works(read, whole, remedy, indent):
    content = json.dumps(whole, indent=indent)
    with pytest.raises(TableError) as error:
        read("a.json", content)
    (command,) = [one for one in re.findall("`(.*?)`", str(error.value)) if remedy in one]
    rows = subprocess.check_output(command, shell=True, input=content.encode())
    assert [record.values for record in read("b.json", rows)] == [["7", "a cat"]]


def test_one_object_past_the_limit_of_a_row_gets_that_remedy_too(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 20)
    with pytest.raises(TableError, match=r"longer than the limit.*jq \.rows"):
        read("a.json", json.dumps(NESTED))
