"""How `--help` lists flags."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cyclopts.help import DefaultFormatter, HelpPanel

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions


class RequiredFirst(DefaultFormatter):
    """Also leaves out the defaults that go without saying."""

    def __call__(self, console: Console, options: ConsoleOptions, panel: HelpPanel) -> None:
        entries = [
            entry.copy(
                default=None if entry.default in ("False", "[]") else entry.default,
                metavar=entry.metavar and entry.metavar.removesuffix("|CHOICE"),
            )
            for entry in panel.entries
        ]
        entries.sort(key=lambda entry: not (entry.positional_label or entry.required))
        super().__call__(console, options, panel.copy(entries=entries))
