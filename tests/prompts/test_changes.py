"""Reading only what changed gives what reading everything would."""

import os
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.sources.prompts import parse, sources
from tensorkiln.store.write import listing
from tests.prompts.conftest import pairs, read, write


class Reader:
    def __init__(self):
        self.last = None

    def __call__(self, *prompts, **options):
        """How many files were parsed, once the result is known to equal a fresh reading."""
        self.last, fresh = read(*prompts, earlier=self.last, **options), read(*prompts, **options)
        for part in ("rows", "skipped", "unread", "overridden"):
            assert getattr(self.last, part) == getattr(fresh, part)
        return self.last.parsed_files


@pytest.fixture
def parsed_files():
    return Reader()


def test_only_new_and_changed_files_are_parsed(parsed_files):
    for name in "ace":
        write(f"d/{name}.jsonl", {name: "an owl"})
    assert parsed_files("d") == 3
    layers = parsed_files.last.listing.layers
    assert parsed_files("d") == 0
    assert parsed_files.last.listing.layers == layers

    write("d/b.jsonl", {"b": "new"})
    assert (parsed_files("d"), parsed_files.last.looked_at) == (1, ["b"])
    assert parsed_files("d/e.jsonl", "d/c.jsonl", "d") == 0
    Path("d/c.jsonl").unlink()
    assert parsed_files("d") == 0
    assert list(parsed_files.last.rows) == ["a", "b", "e"]


def test_appending_to_a_large_file_looks_at_its_end_alone(parsed_files, monkeypatch):
    monkeypatch.setattr(listing, "CHUNK_ITEMS", 10)
    parsed_files(write("a.jsonl", dict.fromkeys(range(42), "owl")))
    parsed_files(write("a.jsonl", dict.fromkeys(range(44), "owl")))
    assert parsed_files.last.looked_at == ["40", "41", "42", "43"]


def test_an_edit_that_keeps_size_and_mtime_is_noticed(parsed_files):
    before = os.stat(write("a.jsonl", {"a": "owl"}))
    parsed_files("a.jsonl")
    os.utime(write("a.jsonl", {"a": "hen"}), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert parsed_files("a.jsonl") == 1


def test_a_caption_is_read_again_when_its_id_would_differ(parsed_files):
    for number in range(50):
        write(f"d/sub/{number}.txt", f"caption {number}")
    assert parsed_files("d") == 50
    write("d/sub/7.txt", "edited")
    assert parsed_files("d") == 1
    assert parsed_files("d/sub") == 50  # other ids
    assert parsed_files("d/sub/*.txt") == 50  # lists, not captions


@pytest.mark.parametrize(
    "option",
    [{"id_column": "b"}, {"prompt_column": "b"}, {"variants": True}, {"encoding": "cp1251"}],
)
def test_another_option_reads_the_files_again(parsed_files, option):
    write("a.csv", "id,prompt,b\n1,é,x\n")
    parsed_files("a.csv")
    assert parsed_files("a.csv", **option) == 1


def test_warnings_and_bad_rows_are_remembered(parsed_files, caplog):
    write("a.csv", b"id,prompt\na,caf\xe9\nb\n")
    assert parsed_files("a.csv", on_error="skip") == 1
    assert parsed_files("a.csv", on_error="skip") == 0
    caplog.clear()
    with pytest.raises(InputError, match="line 3"):
        read("a.csv", earlier=parsed_files.last)
    assert "Windows-1252" in caplog.text


def test_a_file_is_given_up_on_after_too_many_bad_rows(monkeypatch):
    monkeypatch.setattr(parse, "_COUNTED_BAD_ROWS", 2)
    write("a.jsonl", dict.fromkeys(range(9)) | {"last": "owl"})
    with pytest.raises(InputError, match="line 4: reading stopped"):
        read("a.jsonl", on_error="skip", max_skipped=1)
    assert pairs(read("a.jsonl", on_error="skip")) == [("last", "owl")]


def test_other_rules_read_the_files_again(parsed_files, monkeypatch):
    parsed_files(write("a.jsonl", {"a": "owl"}))
    monkeypatch.setattr(sources, "READING_RULES", 1)
    assert parsed_files("a.jsonl") == 1


def test_a_file_that_changes_while_it_is_read_fails(monkeypatch):
    def edit_meanwhile(name):
        write("a.jsonl", {"a": "hen"})
        return name

    monkeypatch.setattr(parse, "as_id", edit_meanwhile)
    with pytest.raises(KilnError, match=r"a\.jsonl changed while it was being read"):
        read(write("a.jsonl", {"a": "owl"}))


TEXTS = st.sampled_from(["x", "y", "z", None, ["x", "y"]])
ROWS = st.dictionaries(st.sampled_from(["a", "b", "c", "a#0", "a#1", "#1"]), TEXTS, max_size=4)
LINES = st.lists(
    st.sampled_from(['{"prompt": "x"}', '{"prompt": "y"}', '{"id": 1, "prompt": "w"}'])
)
FILES = st.sampled_from(["d/1.jsonl", "d/2.jsonl", "d/3.jsonl", "o/1.jsonl", "o/2.jsonl"])
EDITS = st.lists(st.tuples(FILES, st.none() | ROWS | LINES.map("\n".join)), max_size=8)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(EDITS, st.booleans())
def test_any_history_of_edits_ends_as_a_fresh_reading_does(edits, variants):
    for folder in ("d", "o"):
        shutil.rmtree(folder, ignore_errors=True)
        write(f"{folder}/0.jsonl", {"kept": folder})
    reader, options = Reader(), {"overrides": "o", "variants": variants, "on_error": "skip"}
    for name, content in edits:
        Path(name).unlink(missing_ok=True) if content is None else write(name, content)
        with patch.object(listing, "CHUNK_ITEMS", 2):
            try:
                read("d", **options)
            except InputError as error:
                with pytest.raises(InputError) as again:
                    read("d", earlier=reader.last, **options)
                assert str(again.value) == str(error)  # noqa: PT017
            else:
                assert reader("d", **options) >= 0
