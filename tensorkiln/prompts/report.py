"""The notices and problems of all files, collected so that the user gets them at once."""

import os
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log
from tensorkiln.core.sources import SourceFile
from tensorkiln.core.wording import MAX_LISTED_PROBLEMS, listing
from tensorkiln.prompts.parse import Kind
from tensorkiln.prompts.settings import PromptSettings
from tensorkiln.tables.records import place


class Report:
    def __init__(self, files: Sequence[SourceFile]) -> None:
        names = (os.fsencode(file.location).decode(errors="replace") for file in files)
        self.files = pa.array(names, pa.string())
        self._found: list[pa.Table] = []

    def add(self, findings: pa.Table) -> None:
        self._found.append(findings.select(["file", "line", "kind", "text"]))

    def blame(self, rows: pa.Table, kind: Kind, messages: Sequence[str]) -> None:
        """One message for each of the rows."""
        kinds, texts = (
            pa.array([kind] * len(rows), pa.int8()),
            pa.array(messages, pa.large_string()),
        )
        self.add(
            pa.table({"file": rows["file"], "line": rows["line"], "kind": kinds, "text": texts})
        )

    def place(self, file: int, line: int) -> str:
        return place(self.files[file].as_py(), line)

    def has_bad_file(self) -> bool:
        return any(len(_of_kind(findings, Kind.BAD_FILE)) for findings in self._found)

    def conclude(self, settings: PromptSettings, *, any_rows: bool) -> pa.Table:
        """Warn; then fail, or return the rows that are skipped."""
        found = pa.concat_tables(self._found).sort_by(
            [("file", "ascending"), ("line", "ascending")]
        )
        self._warn(_of_kind(found, Kind.NOTICE))
        problems = found.filter(pc.greater(found["kind"], Kind.NOTICE))
        bad_files = _of_kind(found, Kind.BAD_FILE)
        skipping = settings.on_error == "skip"
        if skipping and len(problems) - len(bad_files) > settings.max_skipped:
            headline = f"More rows are bad than --max-skipped allows ({settings.max_skipped:,}):"
            raise self._error(headline, problems)
        if skipping and len(bad_files):
            raise self._error("These problems cannot be skipped:", bad_files)
        if len(bad_files) or not any_rows:
            raise self._error("The prompts cannot be read:", problems)
        if len(problems) and not skipping:
            headline = "Some rows are bad. Mend them, or leave them out with --on-error skip:"
            raise self._error(headline, problems)
        files = self.files.take(problems["file"])
        return pa.table({"file": files, "line": problems["line"], "problem": problems["text"]})

    def _error(self, headline: str, problems: pa.Table) -> InputError:
        first = problems[:MAX_LISTED_PROBLEMS].to_pylist()
        lines = [f"{self.place(row['file'], row['line'])}: {row['text']}" for row in first]
        only_counted = [""] * (len(problems) - len(lines))
        return InputError(listing(headline, lines + only_counted))

    def _warn(self, notices: pa.Table) -> None:
        """Once for each message, however many files it is about."""
        files: dict[str, list[int]] = {}
        for file, message in zip(
            *notices.select(["file", "text"]).to_pydict().values(), strict=True
        ):
            files.setdefault(message, []).append(file)
        for message, (first, *others) in files.items():
            more = f" (and {len(others):,} more)" if others else ""
            log.warning("%s%s: %s", self.place(first, 0), more, message)


def _of_kind(findings: pa.Table, kind: Kind) -> pa.Table:
    return findings.filter(pc.equal(findings["kind"], kind))
