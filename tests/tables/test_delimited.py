import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.tables import ABSENT, BadRow, MissingColumnError, Notice, Record, TableError


def texts(items):
    return [item.values[1] for item in items if not isinstance(item, Notice)]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("title", ["", "Prompt\n", "Autumn set~~\n~~\n", 'sep=~\n"Draft\n'])
def test_the_header_is_found_under_a_title_with_any_delimiter(read, name, delimiter, title):
    content = f"{title} ID ~Note~PROMPT \n007~~NA\n~~\n1e3~x~null\n".replace("~", delimiter)
    first = title.count("\n") + 2
    assert read(name, content) == [Record(first, ["007", "NA"]), Record(first + 2, ["1e3", "null"])]


@given(
    cells=st.lists(st.text('ab ,;"\t\r\n\u2028\\é'), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_spreadsheet_writes_is_read_back_or_doubted(read, cells, delimiter, quoting):
    content = io.StringIO()
    writer = csv.writer(content, delimiter=delimiter, quoting=quoting)
    writer.writerows([("id", "prompt"), *enumerate(cells)])
    items = read("a.csv", content.getvalue())
    if delimiter != "\t" or not isinstance(items[0], Notice):
        assert texts(items) == cells


@pytest.mark.parametrize(
    "cells",
    [
        ['"SALE" in red letters', "plain"],
        ['a 7" single', '"quoted whole"'],
        ['"never closed', "plain"],
        ['"one" and "two"'],
    ],
)
def test_literal_quotes_in_tsv_are_kept(read, cells):
    content = "id\tprompt\n" + "".join(f"x\t{cell}\n" for cell in cells)
    assert read("a.tsv", content) == [Record(n, ["x", cell]) for n, cell in enumerate(cells, 2)]


@pytest.mark.parametrize(
    ("rows", "expected", "reading"),
    [
        ('a\t"Hello"\n', ['"Hello"'], "kept"),
        ('a\t"red, ripe"\n', ["red, ripe"], "dropped"),
        ('a\t"open\nb\ta 7"\n', ['"open', 'a 7"'], "kept"),
    ],
)
def test_tsv_quotes_that_could_be_either_are_reported(read, rows, expected, reading):
    items = read("a.tsv", f"id\tprompt\n{rows}")
    assert texts(items) == expected
    assert "line 2" in items[0].message
    assert reading in items[0].message


def test_a_cut_spreadsheet_tsv_is_not_mistaken_for_a_literal_one(read):
    whole, cut = read("a.tsv", 'id\tprompt\na\t"say ""hi"""\nb\t"say ""b')
    assert whole == Record(2, ["a", 'say "hi"'])
    assert isinstance(cut, BadRow)


def test_bad_rows_have_their_line_and_spare_the_rest(read):
    items = read("a.csv", 'id,prompt\na,"one\ntwo"\nb,red, ripe\nc\nd,"x" y\ne,fine\n')
    assert [(type(item), item.line) for item in items] == [
        (Record, 2),
        (BadRow, 4),
        (BadRow, 5),
        (BadRow, 6),
        (Record, 7),
    ]
    assert "more cells" in items[1].problem
    assert "fewer cells" in items[2].problem


def test_an_unclosed_quote_never_swallows_rows(read):
    with pytest.raises(TableError, match="line 2: a quote opens here"):
        read("a.csv", 'id,prompt\na,"open\nb,fine\nc,"also, fine"\n')


def test_padding_on_the_right_does_not_hide_an_unquoted_comma(read):
    good, bad = read("a.csv", "id,prompt,\na,red,\nb,red, ripe\n")
    assert good == Record(2, ["a", "red"])
    assert isinstance(bad, BadRow)


def test_joined_files_repeat_their_header(read):
    assert texts(read("a.csv", "\ufeffid,prompt\na,one\n\ufeffid,prompt\nb,two\n")) == [
        "one",
        "two",
    ]
    assert read("a.csv", "prompt\nprompt\n") == [Record(2, [ABSENT, "prompt"])]


@pytest.mark.parametrize(
    ("content", "words", "values"),
    [
        ("id, prompt\na, fox\n", "spaces after", ["a", " fox"]),
        ("a,fox\nb,text\nc,hen\n", "line 2 was taken as the header", [ABSENT, "hen"]),
        ("imageId,prompt\na,fox\n", "'imageId' is meant", [ABSENT, "fox"]),
    ],
)
def test_guesses_are_reported(read, content, words, values):
    notice, record = read("a.csv", content)
    assert words in notice.message
    assert record.values == values


def test_missing_and_rival_columns_name_the_remedy(read):
    with pytest.raises(MissingColumnError, match=r"found: 'id', 'words'.*--column"):
        read("a.csv", "id;words\na;fox\n")
    with pytest.raises(TableError, match=r"'Text', 'prompt'\. Choose one with --column"):
        read("a.csv", "Text,prompt\na,b\n")
    with pytest.raises(TableError, match="Keep only one"):
        read("a.csv", "prompt,prompt\na,b\n")
