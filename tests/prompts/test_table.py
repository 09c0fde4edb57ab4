import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from pydantic import ValidationError

from tensorkiln.core.errors import InputError
from tensorkiln.prompts.parse import text_id
from tensorkiln.prompts.settings import PromptSettings, prompt_files
from tests.prompts.conftest import pairs, read, write


def test_rows_keep_their_order_place_and_text():
    write("b.jsonl", {2**53 + 1: " padded ", "../x|=y": ""})
    write("a.csv", 'Caption;ID\n\n"two\r\nlines";007\n')
    table = read("b.jsonl", "a.csv")
    assert table.rows.to_pydict() == {
        "id": ["9007199254740993", "../x|=y", "007"],
        "text": [" padded ", "", "two\r\nlines"],
        "file": ["b.jsonl", "b.jsonl", "a.csv"],
        "line": [1, 2, 3],
    }
    assert table.rows.schema.types == [
        pa.large_string(),
        pa.large_string(),
        pa.dictionary(pa.int32(), pa.string()),
        pa.int64(),
    ]
    assert (len(table.skipped), table.overridden, table.parsed_files) == (0, 0, 2)


def test_ids_from_text_never_change():
    assert text_id("abc") == "ba7816bf8f01cfea414140de5dae2223"  # the SHA-256 test vector
    write("a.jsonl", '{"prompt": ["a", "é"]}')
    assert pairs(read("a.jsonl", variants=True))[0][0] == text_id('["a", "\\u00e9"]') + "#0"


def test_repeats_without_ids_collapse_across_files():
    write("a.txt", "an owl\r\n\r\n prompt \r\nan owl\r\n")
    write("b.jsonl", '{"text": "an owl"}\n{"text": ""}\n')
    expected = [(text_id(text), text) for text in ("an owl", " prompt ", "")]
    assert pairs(read("a.txt", "b.jsonl")) == expected


def test_columns_can_be_named():
    write("a.csv", "File Name,id,text,caption\nx.png,1,alt,long\n")
    assert pairs(read("a.csv", id_column="file_name", prompt_column="Caption")) == [
        ("x.png", "long")
    ]
    with pytest.raises(InputError, match="no column is called 'key'"):
        read("a.csv", id_column="key", prompt_column="text")


def test_a_folder_holds_captions(caplog):
    write("d/birds/owl.v2.TXT", "\ufeff an owl \r\n")
    write("d/empty.txt", "")
    write("d/empty.json", '{\n "width": 512\n}')
    write("d/empty.jpg", "")
    assert pairs(read("d")) == [("birds/owl.v2", " an owl "), ("empty", "")]
    assert not caplog.messages


def test_captions_with_several_lines_warn_once_and_a_glob_makes_them_lists(caplog):
    write("d/a.txt", "one\ntwo\n")
    write("d/b.txt", "two\nthree\n")
    assert pairs(read("d")) == [("a", "one\ntwo"), ("b", "two\nthree")]
    (warning,) = caplog.messages
    assert warning.startswith("d/a.txt (and 1 more)")
    assert "glob" in warning
    assert read("d/*.txt").rows["text"].to_pylist() == ["one", "two", "three"]


def test_likely_mistakes_are_warned_of(caplog):
    write("d/README.txt", "notes")
    write("d/a.jsonl", {"a": "owl"})
    write("sheet.txt", "id\tprompt\na\towl\n")
    assert len(read("d", "sheet.txt").rows) == 4
    assert "Both captions (d/README.txt) and tables" in caplog.messages[0]
    assert "starts like a table" in caplog.messages[1]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ('{"id": "b", "prompt": null}', "the prompt is null"),
        ('{"id": "b", "prompt": 7}', "the prompt is 7"),
        ('{"id": "b", "prompt": {"en": "x"}}', "the prompt is an object"),
        ('{"id": "b", "prompt": ["x"]}', "--variants"),
        ('{"id": "b", "prompt": "x \\ud83d"}', "half of a surrogate pair"),
        ('{"id": "\\ud83d", "prompt": "x"}', "the id has half"),
        ('{"id": "", "prompt": "x"}', "reserved"),
        ('{"id": "__metadata__", "prompt": "x"}', "reserved"),
        ('{"id": 1.0, "prompt": "x"}', "the id is 1.0"),
        ('{"id": true, "prompt": "x"}', "the id is true"),
        ('{"id": null, "prompt": "x"}', "the id is null"),
        ('{"prompt": "x"}', "has no id"),
        ('{"id": "b", "prompt": "x', "cut short"),
        pytest.param('{"id": "' + "i" * 1025 + '", "prompt": "x"}', "limit is 1,024", id="long id"),
    ],
)
def test_a_bad_row_is_refused_or_skipped(row, words):
    write("a.jsonl", '{"id": "a", "prompt": "owl"}\n' + row)
    with pytest.raises(InputError, match=rf"--on-error skip:\n  a\.jsonl, line 2: .*{words}"):
        read("a.jsonl")
    table = read("a.jsonl", on_error="skip")
    assert pairs(table) == [("a", "owl")]
    (skipped,) = table.skipped.to_pylist()
    assert (skipped["file"], skipped["line"]) == ("a.jsonl", 2)
    assert words in skipped["problem"]


def test_a_damaged_caption_is_one_bad_row():
    write("d/a.txt", "owl")
    write("d/b.txt", b"\0" * 50)
    write("d/c.txt", b"x" * 2000 + b"\0")
    write(os.fsdecode(b"d/d\xff.txt"), "hen")
    table = read("d", on_error="skip")
    assert pairs(table) == [("a", "owl")]
    assert table.skipped["file"].to_pylist() == ["d/b.txt", "d/c.txt", "d/d\ufffd.txt"]


def test_the_first_twenty_problems_of_all_files_come_at_once():
    write("a.csv", "id,prompt\nx,owl\nx,hen\n")
    write("b.txt", "\n")
    write("c.jsonl", dict.fromkeys(range(30)))
    with pytest.raises(InputError) as error:
        read("a.csv", "b.txt", "c.jsonl")
    _, *problems, rest = str(error.value).splitlines()
    assert "a.csv, line 3: the id 'x' is also at a.csv, line 2" in problems[0]
    assert "b.txt: there are no rows" in problems[1]
    assert "c.jsonl, line 18" in problems[19]
    assert rest == "  and 12 more"


def test_skipping_has_limits():
    write("a.jsonl", {1: "owl", 2: None, 3: None})
    assert len(read("a.jsonl", on_error="skip", max_skipped=2).skipped) == 2
    with pytest.raises(InputError, match=r"--max-skipped allows \(1\)"):
        read("a.jsonl", on_error="skip", max_skipped=1)
    with pytest.raises(
        InputError, match=r"b\.jsonl, line 1: the id '1' is also at a\.jsonl, line 1"
    ):
        read("a.jsonl", write("b.jsonl", {"1": "owl"}), on_error="skip")
    with pytest.raises(InputError, match="no rows"):
        read("a.jsonl", write("empty.jsonl", ""), on_error="skip")
    with pytest.raises(InputError, match="cannot be read"):
        read(write("all-bad.jsonl", {1: None}), on_error="skip")


def test_variants_come_from_lists_or_several_columns():
    write("a.jsonl", {"a": ["owl", "bird"], "b": "hen", "c": [], "d": ["x", None]})
    table = read("a.jsonl", variants=True, on_error="skip")
    assert pairs(table) == [("a#0", "owl"), ("a#1", "bird"), ("b#0", "hen")]
    assert table.skipped["line"].to_pylist() == [3, 4]
    write("a.csv", "id,long,short\na,an owl,owl\n")
    assert pairs(read("a.csv", prompt_column=["short", "long"])) == [
        ("a#0", "owl"),
        ("a#1", "an owl"),
    ]


def test_prompt_files_lists_overrides_too():
    write("d/main.jsonl", {"a": "owl"})
    write("d/fixes.jsonl", {"a": "hen"})
    settings = PromptSettings(prompts=["d"], overrides=["d/fixes.jsonl"])
    assert prompt_files(settings) == [Path("d/main.jsonl"), Path("d/fixes.jsonl")]


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(ValidationError, match="not a text encoding"):
        PromptSettings(prompts=["a.csv"], encoding=encoding)


def test_the_settings_import_nothing_heavy():
    code = "import sys, tensorkiln.prompts.settings; print({'pyarrow', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
