import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tensorkiln.tables import ABSENT, MissingColumnError, Record, TableError, limits


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, row_group_size=300)
    return file.getvalue()


def test_rows_are_numbered_across_row_groups(read):
    texts = [f" n°{number} " for number in range(700)]
    content = parquet(image=[b"\0"] * 700, Text=pa.array(texts).dictionary_encode(), id=range(700))
    assert read("a.parquet", content) == [Record(n + 1, [n, text]) for n, text in enumerate(texts)]


def test_lists_and_nulls_arrive_as_they_are(read):
    items = read("a.parquet", parquet(prompt=[["a", "b"], None]))
    assert items == [Record(1, [ABSENT, ["a", "b"]]), Record(2, [ABSENT, None])]


def test_broken_files_are_refused(read):
    for content in (b"", parquet(prompt=["a"])[:-9]):
        with pytest.raises(TableError, match="not a complete Parquet file"):
            read("a.parquet", content)
    with pytest.raises(MissingColumnError, match="found: 'words'"):
        read("a.parquet", parquet(words=["a"]))
    with pytest.raises(TableError, match="no rows"):
        read("a.parquet", parquet(prompt=pa.array([], pa.string())))
    with pytest.raises(TableError, match=r"End its name in \.parquet"):
        read("a.csv", parquet(prompt=["a"]))


def test_limits_hold_for_repeated_values_too(read, monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_UNPACKED_BYTES", 1_000_000)
    with pytest.raises(TableError, match="unpacks to more than"):
        read("a.parquet", parquet(prompt=["x" * 50_000] * 300))
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 10)
    with pytest.raises(TableError, match="row 2: the row is longer"):
        read("a.parquet", parquet(prompt=["short", "x" * 11]))
