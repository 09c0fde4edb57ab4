"""All prompt files -> one validated table."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.core.progress import log
from tensorkiln.core.sources import SourceFile
from tensorkiln.core.wording import MAX_LISTED_PROBLEMS
from tensorkiln.prompts import overrides
from tensorkiln.prompts.memo import Memo
from tensorkiln.prompts.parse import Kind
from tensorkiln.prompts.report import Report
from tensorkiln.prompts.selection import select
from tensorkiln.prompts.settings import PromptSettings, find_prompt_files, is_caption

_NO_ID = "the row has no id, while other rows of the file have one. Give it an id."
_NO_TARGET = "the prompt files have no id {} to override. Correct the id, or remove the row."


@dataclass(frozen=True)
class PromptTable:
    rows: pa.Table
    """`id`, `text`, `file` and `line`, in file order. Ids are unique."""
    skipped: pa.Table
    """`file`, `line` and `problem` of each row that `--on-error skip` left out."""
    overridden: int
    parsed_files: int


def read_prompts(
    settings: PromptSettings, parsed: Path | None = None, *, keep: bool = True
) -> PromptTable:
    """`parsed` is a folder of earlier parse results. With `keep`, the caller holds its lock."""
    main_files, override_files = find_prompt_files(settings)
    _warn_of_mixed_folders(main_files)
    report = Report([*main_files, *override_files])
    memo = Memo(parsed, settings, keep=keep)
    rows = _valid_rows(memo.findings(main_files, override=False), report)
    overridden = 0
    if override_files:
        found = memo.findings(override_files, override=True)
        files = pc.add(found["file"], pa.scalar(len(main_files), pa.int32()))
        found = found.drop_columns("file").append_column("file", files)
        rows, overridden = _overridden(rows, _valid_rows(found, report), report)
    memo.remove_unused()
    skipped = report.conclude(settings, any_rows=len(rows) > 0)

    files = pa.DictionaryArray.from_arrays(rows["file"].combine_chunks(), report.files)
    table = pa.table(
        {"id": rows["name"], "text": rows["text"], "file": files, "line": rows["line"]}
    )
    return PromptTable(table, skipped, overridden, memo.parsed_files)


def _warn_of_mixed_folders(files: Sequence[SourceFile]) -> None:
    caption = next((file for file in files if is_caption(file)), None)
    table = next((file for file in files if file.below and not is_caption(file)), None)
    if caption and table:
        log.warning(
            "Both captions (%s) and tables (%s) were found in folders, and all are read. "
            "To read one kind only, name its files or use a glob.",
            caption.location,
            table.location,
        )


def _valid_rows(findings: pa.Table, report: Report) -> pa.Table:
    """The prompts, each id once. `name` is the id with its variant's number."""
    kinds, files = findings["kind"].to_numpy(), findings["file"].to_numpy()
    report.add(findings.filter(kinds >= Kind.NOTICE))
    lacks_id = (kinds == Kind.HASHED) & np.isin(files, files[kinds == Kind.NAMED])
    anonymous = findings.filter(lacks_id & (findings["variant"].to_numpy() < 1))
    report.blame(anonymous, Kind.BAD_ROW, [_NO_ID] * len(anonymous))
    rows = select(findings, np.flatnonzero((kinds < Kind.NOTICE) & ~lacks_id))

    names = rows["id"]
    if len(rows) and rows["variant"][0].as_py() >= 0:
        number = rows["variant"].cast(pa.large_string())
        names = pc.binary_join_element_wise(names, number, pa.scalar("#", pa.large_string()))
    return _without_repeats(rows.append_column("name", names), report)


def _without_repeats(rows: pa.Table, report: Report) -> pa.Table:
    first = pc.index_in(rows["name"], rows["name"]).to_numpy()
    repeated = first != np.arange(len(rows))
    hashed = rows["kind"].to_numpy() == Kind.HASHED
    clashes = np.flatnonzero(repeated & ~(hashed & hashed[first]))
    messages = []
    for index in clashes[:MAX_LISTED_PROBLEMS]:
        (earlier,) = rows.slice(first[index], 1).to_pylist()
        where = report.place(earlier["file"], earlier["line"])
        messages.append(
            f"the id {earlier['name']!r} is also at {where}. "
            "Give each row its own id, or pass the newer file to --overrides."
        )
    only_counted = [""] * (len(clashes) - len(messages))
    places = rows.select(["file", "line"]).take(clashes)
    report.blame(places, Kind.BAD_FILE, messages + only_counted)
    return select(rows, np.flatnonzero(~repeated))


def _overridden(rows: pa.Table, new: pa.Table, report: Report) -> tuple[pa.Table, int]:
    if report.has_bad_file():  # the ids are incomplete, so good overrides would look unknown
        return rows, 0
    new = overrides.with_targets(rows, new)
    known = pc.is_valid(new["target"]).to_numpy()
    unknown = new.filter(~known & (new["variant"].to_numpy() < 1))
    messages = [_NO_TARGET.format(repr(name)) for name in unknown["id"].to_pylist()]
    report.blame(unknown, Kind.BAD_ROW, messages)
    new = _without_repeats(select(new, np.flatnonzero(known)), report)
    return (overrides.apply(rows, new) if len(new) else rows), len(new)
