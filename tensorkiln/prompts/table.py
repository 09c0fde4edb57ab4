"""All prompt files -> one validated table."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.core.errors import MAX_LISTED_PROBLEMS, InputError, listing
from tensorkiln.core.progress import log
from tensorkiln.core.sources import SourceFile
from tensorkiln.prompts import overrides
from tensorkiln.prompts.memo import Memo
from tensorkiln.prompts.parse import Kind
from tensorkiln.prompts.settings import PromptSettings, find_prompt_files
from tensorkiln.tables.records import place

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
    report = _Report([*main_files, *override_files])
    memo = Memo(parsed, settings, keep=keep)
    rows = _valid_rows(memo.findings(main_files, override=False), report)
    overridden = 0
    if override_files:
        found = memo.findings(override_files, override=True)
        found = _with(found, "file", pc.add(found["file"], pa.scalar(len(main_files), pa.int32())))
        rows, overridden = _overridden(rows, _valid_rows(found, report), report)
    memo.remove_unused()
    skipped = report.conclude(settings, any_rows=len(rows) > 0)

    files = pa.DictionaryArray.from_arrays(rows["file"].combine_chunks(), report.files)
    table = pa.table(
        {"id": rows["name"], "text": rows["text"], "file": files, "line": rows["line"]}
    )
    return PromptTable(table, skipped, overridden, memo.parsed_files)


class _Report:
    """Collects the notices and problems of all files, to give them at once."""

    def __init__(self, files: Sequence[SourceFile]) -> None:
        names = (os.fsencode(file.path).decode(errors="replace") for file in files)
        self.files = pa.array(names, pa.string(), size=len(files))
        self._found: list[pa.Table] = []
        self._unlisted = 0

    def add(self, findings: pa.Table) -> None:
        self._found.append(findings.select(["kind", "file", "line", "text"]))

    def add_problem(self, rows: pa.Table, kind: Kind, messages: list[str]) -> None:
        """The rows beyond the messages given are only counted."""
        self._unlisted += len(rows) - len(messages)
        rows = _with(rows[: len(messages)], "text", pa.array(messages, pa.large_string()))
        self.add(_with(rows, "kind", pa.array([kind] * len(rows), pa.int8())))

    def place(self, row: dict[str, int]) -> str:
        return place(self.files[row["file"]].as_py(), row["line"])

    def has_bad_file(self) -> bool:
        return any(len(_of_kind(findings, Kind.BAD_FILE)) for findings in self._found)

    def conclude(self, settings: PromptSettings, *, any_rows: bool) -> pa.Table:
        """Warn, then fail or return the skipped rows."""
        found = pa.concat_tables(self._found).sort_by(
            [("file", "ascending"), ("line", "ascending")]
        )
        self._warn(_of_kind(found, Kind.NOTICE))
        problems = found.filter(pc.greater(found["kind"], Kind.NOTICE))
        skipping = settings.on_error == "skip"
        if len(problems) > settings.max_skipped and skipping:
            self._fail(
                f"More rows are bad than --max-skipped allows ({settings.max_skipped:,}):", problems
            )
        elif self.has_bad_file() or not any_rows:
            bad_files = _of_kind(found, Kind.BAD_FILE)
            self._fail(
                "The prompts cannot be read:",
                bad_files if skipping and len(bad_files) else problems,
            )
        elif len(problems) and not skipping:
            self._fail(
                "Some rows are bad. Mend them, or leave them out with --on-error skip:", problems
            )
        files = self.files.take(problems["file"])
        return pa.table({"file": files, "line": problems["line"], "problem": problems["text"]})

    def _fail(self, headline: str, problems: pa.Table) -> None:
        first = problems[:MAX_LISTED_PROBLEMS].to_pylist()
        lines = [f"{self.place(row)}: {row['text']}" for row in first]
        raise InputError(
            listing(headline, lines + [""] * (len(problems) + self._unlisted - len(lines)))
        )

    def _warn(self, notices: pa.Table) -> None:
        """Once for each message, however many files it is about."""
        groups = notices.group_by("text").aggregate([("file", "min"), ("file", "count_distinct")])
        for group in groups.sort_by("file_min").to_pylist():
            others = group["file_count_distinct"] - 1
            more = f" (and {others:,} more)" if others else ""
            log.warning("%s%s: %s", self.files[group["file_min"]].as_py(), more, group["text"])


def _valid_rows(findings: pa.Table, report: _Report) -> pa.Table:
    """The prompts, each id once. `name` is the id with its variant's number."""
    kinds, files = findings["kind"].to_numpy(), findings["file"].to_numpy()
    report.add(findings.filter(kinds >= Kind.NOTICE))
    lacks_id = (kinds == Kind.HASHED) & np.isin(files, files[kinds == Kind.NAMED])
    anonymous = findings.filter(lacks_id & (findings["variant"].to_numpy() < 1))
    report.add_problem(anonymous, Kind.BAD_ROW, [_NO_ID] * len(anonymous))
    rows = _kept(findings, (kinds < Kind.NOTICE) & ~lacks_id)

    names = rows["id"]
    if len(rows) and rows["variant"][0].as_py() >= 0:
        number = rows["variant"].cast(pa.large_string())
        names = pc.binary_join_element_wise(names, number, pa.scalar("#", pa.large_string()))
    return _without_repeats(rows.append_column("name", names), report)


def _without_repeats(rows: pa.Table, report: _Report) -> pa.Table:
    first = pc.index_in(rows["name"], rows["name"]).to_numpy()
    repeated = first != np.arange(len(rows))
    hashed = rows["kind"].to_numpy() == Kind.HASHED
    clashes = np.flatnonzero(repeated & ~(hashed & hashed[first]))
    messages = []
    for index in clashes[:MAX_LISTED_PROBLEMS]:
        (earlier,) = rows.slice(first[index], 1).to_pylist()
        messages.append(
            f"the id {earlier['name']!r} is also at {report.place(earlier)}. "
            "Give each row its own id; --overrides replaces a text."
        )
    places = rows.select(["kind", "file", "line"]).take(clashes)
    report.add_problem(places, Kind.BAD_FILE, messages)
    return _kept(rows, ~repeated)


def _overridden(rows: pa.Table, new: pa.Table, report: _Report) -> tuple[pa.Table, int]:
    if report.has_bad_file():  # the ids are incomplete, so good overrides would look unknown
        return rows, 0
    new = overrides.with_targets(rows, new)
    known = pc.is_valid(new["target"]).to_numpy()
    unknown = new.filter(~known & (new["variant"].to_numpy() < 1))
    messages = [_NO_TARGET.format(repr(name)) for name in unknown["id"].to_pylist()]
    report.add_problem(unknown, Kind.BAD_ROW, messages)
    new = _without_repeats(_kept(new, known), report)
    return (overrides.apply(rows, new) if len(new) else rows), len(new)


def _kept(table: pa.Table, mask: np.ndarray) -> pa.Table:
    """`filter`, but sharing the batches that lose nothing: the texts may be most of the memory."""
    batches, start = [], 0
    for batch in table.to_batches():
        part = mask[start : start + len(batch)]
        batches.append(batch if part.all() else batch.filter(part))
        start += len(batch)
    return pa.Table.from_batches(batches, table.schema)


def _of_kind(findings: pa.Table, kind: Kind) -> pa.Table:
    return findings.filter(pc.equal(findings["kind"], kind))


def _with(table: pa.Table, name: str, column: pa.Array) -> pa.Table:
    if name not in table.column_names:
        return table.append_column(name, column)
    return table.set_column(table.column_names.index(name), name, column)
