import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError

from tensorkiln.core.errors import InputError
from tensorkiln.sources.prompts.parse import text_id
from tensorkiln.sources.prompts.settings import PromptSettings, prompt_files
from tests.prompts.conftest import pairs, read, write


def test_rows_keep_their_file_and_text():
    write("b.jsonl", {2**53 + 1: " padded ", "../x|=y": ""})
    write("a.csv", 'Caption;ID\n\n"two\r\nlines";007\n')
    table = read("b.jsonl", "a.csv")
    assert [(row.id, row.source, row.origin) for row in table.rows.values()] == [
        ("../x|=y", "", "b.jsonl"),
        ("007", "two\r\nlines", "a.csv"),
        ("9007199254740993", " padded ", "b.jsonl"),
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
    assert pairs(read("a.txt", "b.jsonl")) == sorted(expected)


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
    write("d/empty.jpg", "")
    assert pairs(read("d")) == [("birds/owl.v2", " an owl "), ("empty", "")]
    assert not caplog.messages


def test_a_caption_file_counts_as_a_txt_file(caplog):
    write("d/a.caption", "an owl\n")
    write("d/b.CAPTION.gz", gzip.compress(b"a hen"))
    assert pairs(read("d")) == [("a", "an owl"), ("b", "a hen")]
    assert pairs(read("d/a.caption")) == [(text_id("an owl"), "an owl")]
    assert not caplog.messages


def test_files_that_may_be_data_and_are_not_read_share_one_line(caplog):
    write("d/a.txt", "owl, night")
    write("d/b.caption", "a hen")
    unread = ["a.caption", "a.json", "b.json", "more.xlsx", "c.csv.part"]
    for name in [*unread, "a.jpg", "a.npz", "README.md", "LICENSE", "a.txt~", "Thumbs.db"]:
        write(f"d/{name}", "not a prompt")
    for _ in range(2):
        assert pairs(read("d")) == [("a", "owl, night"), ("b", "a hen")]
    (warning,) = caplog.messages
    assert warning.startswith(
        "Files that are not read: 2 .json (d/a.json, ...), 1 .part (d/c.csv.part), "
        "1 .xlsx (d/more.xlsx), 1 .caption (d/a.caption). "
    )


def test_a_utf8_caption_among_others_is_named_when_an_encoding_is_given(caplog):
    write("d/old.txt", "一只猫在睡觉".encode("gbk"))
    write("d/new.txt", "红色汽车")
    write("d/plain.txt", "an owl")
    assert dict(pairs(read("d", encoding="gbk")))["old"] == "一只猫在睡觉"
    (warning,) = caplog.messages
    assert warning.startswith("d/new.txt: it looks like UTF-8")


@pytest.mark.parametrize(
    ("files", "options", "unused"),
    [
        (["d"], {"id_column": "key"}, "--id-column"),
        (["d/a.txt"], {"prompt_column": "long"}, "--prompt-column"),
        (["d"], {"id_column": "key", "overrides": "usual.jsonl"}, "--id-column"),
        (["d"], {"prompt_column": "long", "overrides": "usual.jsonl"}, "--prompt-column"),
        (["a.parquet"], {"encoding": "gbk"}, "--encoding"),
        (["d"], {"max_skipped": 5, "on_error": "skip", "encoding": "gbk"}, None),
        (
            ["a.csv"],
            {"id_column": "key", "prompt_column": "long", "overrides": "usual.jsonl"},
            None,
        ),
        (["d"], {"id_column": "key", "prompt_column": "long", "overrides": "a.csv"}, None),
    ],
)
def test_a_flag_with_no_effect_is_named(caplog, files, options, unused):
    write("d/a.txt", "owl")
    write("a.csv", "key,long\na,an owl\n")
    write("usual.jsonl", {"a": "hen"})
    pq.write_table(pa.table({"prompt": ["owl"]}), "a.parquet")
    read(*files, **options)
    assert [f"{unused} is not used" in line for line in caplog.messages] == [True] * bool(unused)


def test_captions_with_several_lines_warn_once_and_a_glob_makes_them_lists(caplog):
    write("d/a.txt", "one\ntwo\n")
    write("d/b.txt", "two\nthree\n")
    assert pairs(read("d")) == [("a", "one\ntwo"), ("b", "two\nthree")]
    (warning,) = caplog.messages
    assert warning.startswith("d/a.txt (and 1 more)")
    assert "glob" in warning
    assert sorted(text for _, text in pairs(read("d/*.txt"))) == ["one", "three", "two"]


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
    (skipped,) = table.skipped
    assert skipped.startswith("a.jsonl, line 2: ")
    assert words in skipped


def test_a_damaged_caption_is_one_bad_row():
    write("d/a.txt", "owl")
    write("d/b.txt", b"\0" * 50)
    write("d/c.txt", b"x" * 2000 + b"\0")
    write(os.fsdecode(b"d/d\xff.txt"), "hen")
    table = read("d", on_error="skip")
    assert pairs(table) == [("a", "owl")]
    assert [re.split("[,:]", one)[0] for one in table.skipped] == [
        "d/b.txt",
        "d/c.txt",
        "d/d\ufffd.txt",
    ]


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
    with pytest.raises(InputError, match=r"--max-skipped allows \(2\)"):
        read("a.jsonl", write("empty.jsonl", ""), on_error="skip", max_skipped=2)
    with pytest.raises(InputError, match="cannot be read"):
        read(write("all-bad.jsonl", {1: None}), on_error="skip")


def test_variants_come_from_lists_or_several_columns():
    write("a.jsonl", {"a": ["owl", "bird"], "b": "hen", "c": [], "d": ["x", None]})
    table = read("a.jsonl", variants=True, on_error="skip")
    assert pairs(table) == [("a#0", "owl"), ("a#1", "bird"), ("b#0", "hen")]
    assert [one.partition(":")[0] for one in table.skipped] == [
        "a.jsonl, line 3",
        "a.jsonl, line 4",
    ]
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
    code = "import sys, tensorkiln.sources.prompts.settings\n"
    code += "print({'pyarrow', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_skipped_caption_is_not_replaced_by_the_one_that_it_outranks():
    write("d/a.txt", "owl")
    write("d/b.caption", "an older text")
    Path("d/b.txt").symlink_to("gone.txt")
    assert pairs(read("d", on_error="skip")) == [("a", "owl")]
