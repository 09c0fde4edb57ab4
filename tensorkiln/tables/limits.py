"""Limits far above real use, which keep a wrong file from taking all the time or memory."""

from pathlib import Path

from tensorkiln.core.wording import readable_bytes
from tensorkiln.tables.records import TableError

MAX_ROW_CHARACTERS = 16_000_000
MAX_ID_CHARACTERS = 1_024
MAX_HEADER_CHARACTERS = 20_000
MAX_TITLE_LINES = 100
ALWAYS_UNPACKED_BYTES = 500_000_000
MAX_PACKING_RATIO = 250


def too_long(path: Path, line: int) -> TableError:
    return TableError(
        path,
        line,
        f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
        "Check that this is the right file, and that each row ends.",
    )


def require_plausible_size(path: Path, unpacked_bytes: int) -> None:
    if unpacked_bytes > ALWAYS_UNPACKED_BYTES:
        limit = max(ALWAYS_UNPACKED_BYTES, MAX_PACKING_RATIO * path.stat().st_size)
        if unpacked_bytes > limit:
            raise TableError(
                path,
                0,
                f"it unpacks to more than {readable_bytes(limit)}, the limit for a file of its "
                "size. If it is the right file, save it as uncompressed JSONL.",
            )
