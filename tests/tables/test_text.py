import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.tables import Notice, Record, TableError, as_text, limits
from tensorkiln.tables.text import open_text

TEXT = "a crème brûlée, “burnt” 🍮\u2028\x85\x0c"
FILES = {
    "a.jsonl": f'\n{{"id": "007", "prompt": "{TEXT[:-1]}\\f"}}\n\n',
    "a.json": f'[\n{{"id": "007",\n "prompt": "{TEXT[:-1]}\\f"}}\n]\n',
    "a.csv": f'id,prompt\n007,"{TEXT}"\n,\n\n',
    "a.tsv": f"id\tprompt\n007\t{TEXT}",
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encodings_line_ends_and_gzip_give_the_same_rows(read, name, encoding):
    for line_end in ("\n", "\r\n", "\r"):
        content = FILES[name].replace("\n", line_end).encode(encoding)
        assert read(name, content) == [Record(2, ["007", TEXT])]
        assert read(f"{name}.gz".upper(), gzip.compress(content)) == [Record(2, ["007", TEXT])]


def test_windows_1252_is_read_with_a_notice(read):
    content = "id,prompt\na,“café”".encode("cp1252")
    notice, record = read("a.csv", content)
    assert isinstance(notice, Notice)
    assert "--encoding" in notice.message
    assert record.values == ["a", "“café”"]
    assert read("a.csv", content, encoding="cp1252") == [record]


def test_a_named_encoding_is_used_unless_the_file_has_a_mark(read):
    content, row = "id,prompt\na,猫", Record(2, ["a", "猫"])
    assert read("a.csv", content.encode("shift_jis"), encoding="shift_jis") == [row]
    assert read("a.csv", content.encode("iso2022_jp"), encoding="iso2022_jp") == [row]
    assert read("a.csv", content.encode("utf-16"), encoding="UTF_16LE") == [row]
    assert read("a.csv", content.encode("utf-8-sig"), encoding="utf8") == [row]
    assert read("a.csv", content.encode(), encoding="utf8") == [row]
    notice, record = read("a.csv", content.encode("utf-16"), encoding="shift_jis")
    assert "--encoding is not used" in notice.message
    assert record == row


def test_a_named_encoding_that_may_garble_utf8_is_obeyed_with_a_notice(read):
    assert "猫".encode("gbk") == "è".encode()
    notice, record = read("a.csv", "id,prompt\na,猫".encode("gbk"), encoding="gbk")
    assert "looks like UTF-8" in notice.message
    assert record.values == ["a", "猫"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("ascii_bytes", [1021, 1022, 1023, 1024, 2047, 3071, 300_000])
def test_a_long_stretch_of_ascii_does_not_decide_the_encoding(read, encoding, ascii_bytes):
    text = "x" * (ascii_bytes - len("prompt\n")) + "“é"
    assert read("a.csv", f"prompt\n{text}".encode(encoding))[-1].values[1] == text


def test_one_damaged_character_spoils_only_its_row(read):
    whole, damaged = read("a.csv", "id,prompt\nb,café\n".encode() + b"a,caf\xc3\n")
    assert as_text(whole.values[1], "prompt") == "café"
    with pytest.raises(ValueError, match=r"0xc3.*--encoding"):
        as_text(damaged.values[1], "prompt")


def test_damage_on_the_first_line_past_ascii_does_not_garble_the_other_rows(read):
    content = b"id,prompt\na,caf\xc3\n" + "b,café\n".encode()
    with pytest.raises(TableError, match=r"line 3: .*garbled.*--encoding"):
        read("a.csv", content)
    assert read("a.csv", content, encoding="utf-8")[1] == Record(3, ["b", "café"])


@given(
    lines=st.lists(st.text("a é上🐈“"), min_size=1, max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_unicode_text_is_read_as_written(tmp_path_factory, lines, encoding):
    path = tmp_path_factory.getbasetemp() / "unicode.txt"
    path.write_bytes("\n".join(lines).encode(encoding))
    with open_text(path) as source:
        assert (source.file.read(), source.notices) == ("\n".join(lines), [])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\nsize 5\n", "git lfs pull"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\nsize 5\n", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04...", "save the sheet as CSV"),
        ("a.csv", b"<!DOCTYPE html>\n", "web page"),
        ("a.csv", b"\x89PNG\r\n\x1a\n\0\0\0\r", "a PNG image"),
        ("a.csv", "id,prompt\na,b".encode("utf-16")[:-1], "not valid utf-16"),
        ("a.csv.gz", gzip.compress(b"id,prompt\na,b\n", mtime=0)[:-6], "cut short"),
        ("a.yaml", b"prompt: a", "does not say the format"),
        ("a.csv", b"", "no rows"),
        ("a.csv", b"id,prompt\n,\n", "no rows"),
        ("a.jsonl", b"\xef\xbb\xbf\n", "no rows"),
        ("a.json", b" [ ] ", "no rows"),
    ],
)
def test_a_file_that_is_no_table_is_refused_by_name(read, name, content, words):
    with pytest.raises(TableError, match=f"{name}: .*{words}"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "start"), [("a.csv", "prompt\n"), ("a.jsonl", '\n{"prompt": "'), ("a.json", '[\n"')]
)
def test_an_endless_row_is_refused(read, name, start):
    with pytest.raises(TableError, match="line 2: the row is longer than the limit"):
        read(name, start + "x" * (limits.MAX_ROW_CHARACTERS + 1))


def test_unpacked_size_is_limited(read, monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_UNPACKED_BYTES", 100_000)
    with pytest.raises(TableError, match="unpacks to more than"):
        read("a.jsonl.gz", gzip.compress(b"\n" * 2_000_000))
    ordinary = "prompt\n" + "".join(f"picture {number}\n" for number in range(20_000))
    assert len(read("a.csv.gz", gzip.compress(ordinary.encode()))) == 20_000


def test_a_stray_zero_byte_does_not_make_a_file_binary(read):
    assert read("a.csv", "id,prompt\na,an\0owl\n") == [Record(2, ["a", "an\0owl"])]


def test_windows_1252_that_only_looks_garbled_is_read(read):
    assert read("a.csv", "id,prompt\na,Â la carte".encode("cp1252"))[1].values[1] == "Â la carte"
