"""One file of rows -> the wanted columns, with line numbers. Knows nothing about their meaning."""

from tensorkiln.tables.read import TABLE_SUFFIXES, read_table
from tensorkiln.tables.records import (
    ABSENT,
    BadRow,
    Column,
    MissingColumnError,
    Notice,
    Record,
    TableError,
)
from tensorkiln.tables.values import as_id, as_text

__all__ = [
    "ABSENT",
    "TABLE_SUFFIXES",
    "BadRow",
    "Column",
    "MissingColumnError",
    "Notice",
    "Record",
    "TableError",
    "as_id",
    "as_text",
    "read_table",
]
