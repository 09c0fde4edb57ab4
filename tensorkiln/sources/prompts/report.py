"""The notices and problems of all files, collected so that the user gets them at once."""

from collections.abc import Sequence

from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log
from tensorkiln.core.wording import MAX_LISTED_PROBLEMS, listing
from tensorkiln.sources.prompts.parse import Kind
from tensorkiln.sources.prompts.settings import PromptSettings
from tensorkiln.tables.records import place


class _Problems:
    """Counts all, and keeps at least the first `most` by file and line."""

    def __init__(self, most: int) -> None:
        self.count, self._most = 0, most
        self._kept: list[tuple[int, int, str]] = []

    def add(self, file: int, line: int, text: str) -> None:
        self.count += 1
        self._kept.append((file, line, text))
        if len(self._kept) > 2 * self._most:
            self._kept = self.first()

    def first(self) -> list[tuple[int, int, str]]:
        return sorted(self._kept)[: self._most]


class Report:
    def __init__(self, files: Sequence[str], settings: PromptSettings) -> None:
        self.files, self._settings = files, settings
        self.bad_files: set[int] = set()
        self._notices: dict[str, list[int]] = {}
        self._all = _Problems(max(settings.max_skipped, MAX_LISTED_PROBLEMS))
        self._fatal = _Problems(MAX_LISTED_PROBLEMS)

    @property
    def fatal(self) -> int:
        return self._fatal.count

    def add(self, file: int, line: int, kind: Kind, text: str) -> None:
        if kind == Kind.NOTICE:
            self._notices.setdefault(text, []).append(file)
            return
        self._all.add(file, line, text)
        if kind == Kind.FATAL:
            self._fatal.add(file, line, text)
        elif kind == Kind.BAD_FILE:
            self.bad_files.add(file)

    def place(self, file: int, line: int) -> str:
        return place(self.files[file], line)

    def conclude(self, *, any_rows: bool) -> list[str]:
        """Warn; then fail, or return the rows and files that are skipped."""
        for message, (first, *others) in self._notices.items():  # once, however many files
            more = f" (and {len(others):,} more)" if others else ""
            log.warning("%s%s: %s", self.place(first, 0), more, message)
        skipping, most = self._settings.on_error == "skip", self._settings.max_skipped
        if skipping and self._all.count - self.fatal > most:
            raise self._error(
                f"More inputs are bad than --max-skipped allows ({most:,}):", self._all
            )
        if skipping and self.fatal:
            raise self._error("These problems cannot be skipped:", self._fatal)
        if self.fatal or not any_rows:
            raise self._error("The prompts cannot be read:", self._all)
        if self._all.count and not skipping:
            headline = "Some inputs are bad. Fix them, or leave them out with --on-error skip:"
            raise self._error(headline, self._all)
        return self._lines(self._all)

    def _lines(self, problems: _Problems) -> list[str]:
        return [f"{self.place(file, line)}: {text}" for file, line, text in problems.first()]

    def _error(self, headline: str, problems: _Problems) -> InputError:
        lines = self._lines(problems)
        return InputError(listing(headline, lines + [""] * (problems.count - len(lines))))
