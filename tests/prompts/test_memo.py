import os
from pathlib import Path

import pytest

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.prompts import memo, parse
from tests.prompts.conftest import pairs, read, write

PARSED = Path("parsed")


@pytest.fixture(autouse=True)
def _small_files_are_tiny(monkeypatch):
    monkeypatch.setattr(memo, "SMALL_FILE_BYTES", 100)


def entries():
    return {entry.name: entry.stat().st_mtime_ns for entry in PARSED.iterdir()}


def parsed_files(*prompts, **options):
    """How many files were parsed, once the result is known to equal a fresh reading."""
    table, fresh = read(*prompts, parsed=PARSED, **options), read(*prompts, **options)
    assert table.rows.to_pydict() == fresh.rows.to_pydict()
    assert table.skipped.to_pydict() == fresh.skipped.to_pydict()
    return table.parsed_files


def test_only_new_and_changed_files_are_parsed():
    write("d/a.jsonl", {"a": "small"})
    write("d/c.jsonl", {"c": "large " * 50})
    write("d/e.jsonl", {"e": "small"})
    assert parsed_files("d") == 3
    assert [name for name, _ in pairs(read("d", parsed=PARSED))] == ["a", "c", "e"]
    before = entries()
    assert parsed_files("d") == 0
    assert entries() == before

    write("d/b.jsonl", {"b": "new"})
    assert parsed_files("d") == 1
    assert parsed_files("d/e.jsonl", "d/c.jsonl", "d") == 0
    Path("d/c.jsonl").unlink()
    Path("d/a.jsonl").unlink()
    assert parsed_files("d") == 0
    assert len(entries()) == 1


def test_an_edit_that_keeps_size_and_mtime_is_noticed():
    before = os.stat(write("a.jsonl", {"a": "owl"}))
    parsed_files("a.jsonl")
    os.utime(write("a.jsonl", {"a": "hen"}), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert parsed_files("a.jsonl") == 1


def test_many_captions_share_one_entry():
    for number in range(50):
        write(f"d/sub/{number}.txt", f"caption {number}")
    assert parsed_files("d") == 50
    write("d/sub/7.txt", "edited")
    assert parsed_files("d") == 1
    assert len(entries()) == 1
    assert parsed_files("d/sub") == 50  # other ids
    assert parsed_files("d/sub/*.txt") == 50  # lists, not captions


@pytest.mark.parametrize(
    "option",
    [{"id_column": "b"}, {"prompt_column": "b"}, {"variants": True}, {"encoding": "cp1251"}],
)
def test_options_are_part_of_the_key(option):
    write("a.csv", "id,prompt,b\n1,é,x\n")
    parsed_files("a.csv")
    assert parsed_files("a.csv", **option) == 1


def test_warnings_and_bad_rows_are_remembered(caplog):
    write("a.csv", b"id,prompt\na,caf\xe9\nb\n")
    assert parsed_files("a.csv", on_error="skip") == 1
    assert parsed_files("a.csv", on_error="skip") == 0
    caplog.clear()
    with pytest.raises(InputError, match="line 3"):
        read("a.csv", parsed=PARSED)
    assert "Windows-1252" in caplog.text


def test_a_file_that_was_given_up_on_is_read_again(monkeypatch):
    monkeypatch.setattr(parse, "_COUNTED_BAD_ROWS", 2)
    write("a.jsonl", dict.fromkeys(range(9)) | {"last": "owl"})
    with pytest.raises(InputError, match="line 4: reading stopped"):
        read("a.jsonl", parsed=PARSED, on_error="skip", max_skipped=1)
    assert parsed_files("a.jsonl", on_error="skip") == 1


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda old: old[:-20], lambda old: old.replace(b"owl", b"owm")]
)
def test_a_damaged_entry_is_parsed_again(damage):
    write("a.jsonl", {"a": "owl"})
    parsed_files("a.jsonl")
    (entry,) = PARSED.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    write(PARSED / ".killed.kiln-tmp", "half")
    assert parsed_files("a.jsonl") == 1
    assert parsed_files("a.jsonl") == 0
    assert len(entries()) == 1


def test_an_entry_of_another_format_is_parsed_again(monkeypatch):
    write("a.jsonl", {"a": "owl"})
    with monkeypatch.context() as patch:
        patch.setattr(memo, "FORMAT", memo.FORMAT + 1)
        parsed_files("a.jsonl")
    assert parsed_files("a.jsonl") == 1
    assert len(entries()) == 1


def test_without_keep_the_folder_is_only_read():
    write("a.jsonl", {"a": "owl"})
    assert parsed_files("a.jsonl", keep=False) == 1
    assert not PARSED.exists()
    parsed_files("a.jsonl")
    before = entries()
    assert parsed_files("a.jsonl", write("b.txt", "hen"), keep=False) == 1
    assert parsed_files("b.txt", keep=False) == 1
    assert entries() == before


def test_a_file_that_changes_while_it_is_read_fails_and_is_not_remembered(monkeypatch):
    write("a.jsonl", {"a": "owl"})

    def edit_meanwhile(name):
        write("a.jsonl", {"a": "hen"})
        return name

    with monkeypatch.context() as patch:
        patch.setattr(parse, "as_id", edit_meanwhile)
        with pytest.raises(KilnError, match=r"a\.jsonl changed while it was being read"):
            read("a.jsonl", parsed=PARSED)
    assert not PARSED.exists()
    assert pairs(read("a.jsonl", parsed=PARSED)) == [("a", "hen")]
