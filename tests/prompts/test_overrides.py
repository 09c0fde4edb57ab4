import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tensorkiln.core.errors import InputError
from tests.prompts.conftest import pairs, read, write


def test_an_override_takes_the_place_of_its_row():
    write("main.csv", "key,alt\na,owl\nb,hen\nc,fox\n")
    write("new.jsonl", {"b": "a brown hen"})
    table = read("main.csv", overrides=["new.jsonl"], id_column="key", prompt_column="alt")
    assert pairs(table) == [("a", "owl"), ("b", "a brown hen"), ("c", "fox")]
    assert [row.origin for row in table.rows.values()] == ["main.csv", "new.jsonl", "main.csv"]
    assert table.overridden == 1


def test_one_variant_or_all_of_them_can_be_replaced():
    write("main.jsonl", {"a": ["1", "2", "3"], "b": ["4", "5"]})
    write("new.jsonl", {"b#1": "five", "a": ["one"]})
    table = read("main.jsonl", overrides=["new.jsonl"], variants=True)
    assert pairs(table) == [("a#0", "one"), ("b#0", "4"), ("b#1", "five")]


CAPTIONS = st.lists(st.text("xy", max_size=2), min_size=1, max_size=3)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    main=st.lists(CAPTIONS, min_size=6, max_size=6),
    new=st.dictionaries(st.integers(0, 5), CAPTIONS, min_size=1),
)
def test_overriding_equals_updating_a_dictionary(main, new):
    rows = dict(enumerate(main))
    table = read(write("a.jsonl", rows), overrides=[write("b.jsonl", new)], variants=True)
    merged = (rows | new).items()
    assert pairs(table) == [(f"{n}#{k}", t) for n, texts in merged for k, t in enumerate(texts)]


def test_an_unknown_id_is_a_bad_row():
    write("main.jsonl", {"a": "owl"})
    write("new.jsonl", {"typo": "hen"})
    with pytest.raises(InputError, match=r"new\.jsonl, line 1: .* no id 'typo'"):
        read("main.jsonl", overrides=["new.jsonl"])
    table = read("main.jsonl", overrides=["new.jsonl"], on_error="skip")
    assert (pairs(table), table.overridden, len(table.skipped)) == ([("a", "owl")], 0, 1)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("b.jsonl", {"a": "y"}, "is also at a.jsonl, line 1"),
        ("b.jsonl", {"a#0": "y"}, "is also at a.jsonl, line 1"),
        ("b.csv", "prompt\ny\n", "no column is called 'id'"),
        ("b.txt", "y\n", "an override needs ids"),
    ],
)
def test_overrides_that_leave_a_doubt_are_refused(name, content, words):
    write("main.jsonl", {"a": "owl"})
    files = [write("a.jsonl", {"a": "x"}), write(name, content)]
    with pytest.raises(InputError, match=words):
        read("main.jsonl", overrides=files, variants=True)
