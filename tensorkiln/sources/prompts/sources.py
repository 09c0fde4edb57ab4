"""Prompt files as the store's sources: which row each id has, once all files have had their say."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tensorkiln.core.files.names import printable
from tensorkiln.core.files.paths import in_bucket
from tensorkiln.core.files.sources import SourceFile
from tensorkiln.core.fingerprint import (
    changed_at,
    digest_json,
    require_unchanged,
    stamp,
    stamp_before_reading,
)
from tensorkiln.core.progress import log
from tensorkiln.core.s3 import inputs
from tensorkiln.sources.prompts.conversations import starts_with_a_conversation
from tensorkiln.sources.prompts.parse import UNUSED_COLUMN, Kind, parse
from tensorkiln.sources.prompts.report import Report
from tensorkiln.sources.prompts.settings import (
    DEFAULT_CAPTION,
    PromptSettings,
    find_prompt_files,
    is_caption,
    is_plain_text,
)
from tensorkiln.store.format.rows import Row, text_key
from tensorkiln.store.pipeline import READING_RULES, SourceReport
from tensorkiln.tables.read import format_suffix

_EMPTY_PROMPT = ""  # its id, its text, its group, and the name of a file that holds only it
_VARIANT_NUMBERS = re.compile(r"(#\d+)+\Z")
_NO_ID = "the row has no id, while other rows of the file have one. Give it an id."
_NO_TARGET = "the prompt files have no id {} to override. Correct the id, or remove the row."
_TARGET_UNREAD = "some of its rows are not used, as their ids may be in the files that are bad."


class _Prompt(NamedTuple):
    file: int
    line: int
    variant: int
    kind: Kind
    id: str
    text: str
    name: str
    """The id with its variant's number."""


class PromptSources:
    """A file's note has its `findings` other than rows, `has_ids`, and an override's `rows`."""

    def __init__(self, settings: PromptSettings, conversations: bool | None = None) -> None:
        """`conversations` is what the cache holds, if there is one."""
        main, overrides, self._unreachable = find_prompt_files(settings)
        if settings.conversations is not None:
            conversations = settings.conversations
        elif conversations is None:
            conversations = not settings.dataset and starts_with_a_conversation(main, settings)
        self.conversations = conversations
        settings = settings.model_copy(update={"conversations": conversations})
        self._settings, self._files, self._main = settings, [*main, *overrides], len(main)
        _warn_of_mixed_folders(main)
        _warn_of_unused_flags(settings, self._files)
        options = [settings.id_column, settings.prompt_column, settings.variants, settings.encoding]
        self._default = settings.dataset.default if settings.dataset else None
        dataset = [*settings.dataset[:2], self._default is None] if settings.dataset else []
        self.rules = digest_json([READING_RULES, options, *dataset, *["messages"] * conversations])
        self._origins = [printable(file.location) for file in self._files]
        self._numbers = {
            "mo"[number >= len(main)] + file.location: number
            for number, file in enumerate(self._files)
        }
        self._file_stamps = [stamp(file.location) or "0" for file in self._files]
        here = os.getcwd()
        self.stamps: dict[str, str | None] = {}
        if not conversations:  # a template renders nothing without a message
            self.stamps[_EMPTY_PROMPT] = repr(self._default)
        for name, file, now in zip(self._numbers, self._files, self._file_stamps, strict=True):
            self.stamps[name] = (
                f"{now} {is_caption(file) and file.below} {_from(here, file.location)}"
            )
        stamped = zip(self._numbers, self._file_stamps, strict=True)
        self.busy = {name for name, now in stamped if settings.is_busy(now)}
        self.notes: dict[str, Any] = {}
        # One wait, for the file that changed last, makes every stamp safe to compare.
        changed = list(map(changed_at, self._file_stamps))
        if max(changed, default=0):
            stamp_before_reading(self._files[changed.index(max(changed))].path)
        self._conclusion: SourceReport | None = None
        self._start()

    def _start(self) -> None:
        self._report = Report([*self._origins, *map(printable, self._unreachable)], self._settings)
        self._unknown: list[_Prompt] = []
        self._retry: list[str] = []

    def in_turn(self, files: list[str]) -> Iterable[str]:
        if not any(in_bucket(file.location) for file in self._files):
            return files
        turns = inputs.fetching_ahead(file[1:] for file in files)
        return (file for _, file in zip(turns, files, strict=True))

    def read(self, file: str) -> Iterator[tuple[str, Any]]:
        if file == _EMPTY_PROMPT:
            yield _EMPTY_PROMPT, [] if self._default is None else [self._default]
            return
        if file in self.busy:
            self.stamps[file] = None
            self.notes[file] = {"findings": [], "has_ids": False, "bad": False, "rows": 0}
            return
        number, findings, kinds, rows = self._numbers[file], [], set(), 0
        source, override = self._files[number], number >= self._main
        for kind, line, id, variant, text in parse(source, self._settings, override=override):
            kinds.add(kind)
            if kind < Kind.NOTICE:
                rows += override
                yield self.group_of(id), [line, variant, kind, id, text]
            else:
                findings.append([line, kind, text])
        require_unchanged(source.path, self._file_stamps[number])
        if max(kinds, default=0) >= Kind.BAD_FILE:  # the cause may be its disk, or --max-skipped
            self.stamps[file] = None
        bad = Kind.BAD_FILE in kinds
        self.notes[file] = {
            "findings": [one for one in findings if not (bad and one[1] == Kind.BAD_ROW)],
            "has_ids": Kind.NAMED in kinds,
            "bad": bad,
            "rows": rows,
        }

    def group_of(self, id: str) -> str:
        """The override `a#1` may mean a variant of `a`."""
        if id == DEFAULT_CAPTION and self._settings.dataset:
            return _EMPTY_PROMPT
        return variant_group(id) if self._settings.numbers_variants else id

    def rows(self, items: list[tuple[str, Any]]) -> list[Row]:
        if items and items[0][0] == _EMPTY_PROMPT:
            texts = zip(
                (_EMPTY_PROMPT, DEFAULT_CAPTION), (_EMPTY_PROMPT, *items[0][1]), strict=False
            )
            return [Row(id, text_key(text), text) for id, text in texts]
        prompts = []
        for file, (line, variant, kind, id, text) in items:
            name, note = id if variant < 0 else f"{id}#{variant}", self.notes[file]
            prompt = _Prompt(self._numbers[file], line, variant, kind, id, text, name)
            if kind == Kind.HASHED and note["has_ids"] and not note["bad"]:
                if variant < 1:
                    self._blame(prompt, Kind.BAD_ROW, _NO_ID)
            elif not note["bad"]:
                prompts.append(prompt)
        if len(prompts) > 1 or (prompts and prompts[0].file >= self._main):
            prompts.sort()
            main = self._without_repeats([one for one in prompts if one.file < self._main])
            prompts = self._overridden(main, [one for one in prompts if one.file >= self._main])
        return [
            Row(one.name, text_key(one.text), one.text, -1, None, None, self._origins[one.file])
            for one in prompts
        ]

    def conclude(self, rows: int) -> SourceReport:
        """Asked again, as when a cache is adopted, it warns no second time."""
        self._conclusion = self._conclusion or self._conclude(
            rows > (_EMPTY_PROMPT in self.stamps) or bool(self._settings.dataset)
        )
        self._start()
        return self._conclusion

    def _conclude(self, any_rows: bool) -> SourceReport:
        report, notes = self._report, [self.notes[name] for name in self._numbers]
        # Where the main files use a column's flag, the overrides need not.
        tables = not all(map(is_plain_text, self._files[: self._main]))
        excused = [UNUSED_COLUMN.format(flag) for flag in ("--id-column", "--prompt-column")]
        for number, note in enumerate(notes):
            for line, kind, text in note["findings"]:
                if not (tables and number >= self._main and text in excused):
                    report.add(number, line, kind, text)
        for number, problem in enumerate(self._unreachable.values(), len(notes)):
            report.add(number, 0, Kind.BAD_FILE, problem)

        unknown = [] if report.fatal else self._unknown  # then the ids may be incomplete
        if report.bad_files:
            # A stored row names its override as its origin, which pruning must then spare too.
            for number in {one.file for one in unknown}:
                report.add(number, 0, Kind.BAD_FILE, _TARGET_UNREAD)
        else:
            for one in (one for one in unknown if one.variant < 1):
                report.add(one.file, one.line, Kind.BAD_ROW, _NO_TARGET.format(repr(one.id)))
        skipped = report.conclude(any_rows=any_rows)
        unread = [report.files[number] for number in sorted(report.bad_files)]
        read = [
            origin for origin, note in zip(self._origins, notes, strict=True) if not note["bad"]
        ]
        counts = {"overridden": sum(note["rows"] for note in notes) - len(unknown)}
        if self.conversations:
            counts["no_assistant"] = 0  # the store counts them
        return SourceReport(
            skipped, unread, read, self._retry + [one.id for one in unknown], counts
        )

    def _blame(self, prompt: _Prompt, kind: Kind, problem: str) -> None:
        self._report.add(prompt.file, prompt.line, kind, problem)
        if len(self._retry) < self._settings.max_skipped:  # with more, the run fails
            self._retry.append(prompt.id)

    def _without_repeats(self, prompts: list[_Prompt]) -> list[_Prompt]:
        firsts: dict[str, _Prompt] = {}
        for one in prompts:
            first = firsts.setdefault(one.name, one)
            if first is not one and not first.kind == one.kind == Kind.HASHED:
                where = self._report.place(first.file, first.line)
                remedy = "Give each row its own id, or pass the newer file to --overrides."
                if self._settings.dataset:
                    remedy = "Give each picture its own id, and its captions in one file."
                self._blame(one, Kind.FATAL, f"the id {one.name!r} is also at {where}. {remedy}")
        return list(firsts.values())

    def _overridden(self, main: list[_Prompt], overrides: list[_Prompt]) -> list[_Prompt]:
        """The id `a` stands for all of its variants, and `a#1` for that one alone."""
        ids, names, used = {one.id for one in main}, {one.name for one in main}, []
        for one in overrides:
            if one.id in ids or one.id in names:
                used.append(one if one.id in ids else one._replace(name=one.id))
            else:
                self._unknown.append(one._replace(text=""))
        replaced = {one.id for one in used}
        kept = [one for one in main if one.id not in replaced and one.name not in replaced]
        return kept + self._without_repeats(used)


def _from(folder: str, location: str) -> str:
    return location if in_bucket(location) else os.path.join(folder, location)


def variant_group(id: str) -> str:
    return _VARIANT_NUMBERS.sub("", id) or id[:1]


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


def _warn_of_unused_flags(settings: PromptSettings, files: Sequence[SourceFile]) -> None:
    if all(is_plain_text(file) or is_caption(file) for file in files):
        columns = {"--id-column": settings.id_column, "--prompt-column": settings.prompt_column}
        for flag in filter(columns.get, columns):
            log.warning("%s is not used: none of the prompt files is a table.", flag)
    if settings.encoding and all(format_suffix(file.path) == ".parquet" for file in files):
        log.warning("--encoding is not used: text in Parquet files is always UTF-8.")
