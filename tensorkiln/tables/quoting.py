"""Whether a tab-separated file quotes as a spreadsheet does, or holds its quotes as text.

Both kinds are common and neither says which it is, so the file's cells are the evidence.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from tensorkiln.tables.records import Notice

# The inside of a quoted cell, then its closing quote if that is there.
_INSIDE = re.compile(r'(?:[^"]++|"")*+("?)')


def uses_quoting(lines: Iterable[str], header_line: int) -> tuple[bool, Notice | None]:
    """`lines` starts at the header. There is a notice where the cells leave a doubt."""
    counts: Counter[str] = Counter()
    first: dict[str, int] = {}
    for kind, number in _evidence(lines):
        counts[kind] += 1
        first.setdefault(kind, header_line + number)

    # On a tie the strict reading wins: it refuses what does not fit, where the other takes all.
    if counts["spreadsheet"] >= max(counts["malformed"], 1):
        return True, None
    if counts["malformed"] or counts["bare"]:
        quoted, doubt = False, first.get("spreadsheet")
    else:
        quoted = not counts["needless"]
        doubt = first.get("needless") or first.get("comma")
    if doubt is None:
        return quoted, None
    reading = "a spreadsheet's quoting, and dropped" if quoted else "part of the text, and kept"
    return quoted, Notice(
        f"the quotes around cells (first on line {doubt}) were taken as {reading}. "
        "If that is wrong, save the file as CSV or JSONL."
    )


def _evidence(lines: Iterable[str]) -> Iterator[tuple[str, int]]:
    opened: int | None = None  # the line on which a quote that is still open began
    crossed_tab = False
    for number, line in enumerate(lines):
        if opened is None and '"' not in line:
            continue
        for position, cell in enumerate(line.rstrip("\r\n").split("\t")):
            if opened is not None:
                crossed_tab |= position > 0
                if not (inside := _INSIDE.fullmatch(cell)):
                    yield "malformed", opened
                elif not inside[1]:
                    continue
                else:
                    # Across both lines and tabs, two stray quotes would be swallowing whole rows.
                    yield "needless" if crossed_tab and number > opened else "spreadsheet", opened
                opened = None
            elif not cell.startswith('"'):
                if '"' in cell:
                    yield "bare", number
            elif not (inside := _INSIDE.fullmatch(cell, 1)):
                yield "malformed", number
            elif not inside[1]:
                opened, crossed_tab = number, False
            elif number == 0 or '""' in cell:
                yield "spreadsheet", number
            else:
                yield "comma" if "," in cell else "needless", number  # Excel quotes commas too
    if opened is not None:
        yield "malformed", opened
