"""The result of a check, as the command line, the stored reports and Dagster all show it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from tensorkiln.core.errors import KilnError
from tensorkiln.core.wording import listing


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str = ""
    figure: float | None = None
    limit: float | None = None
    offenders: list[str] = field(default_factory=list)
    """The ids, keys or files at fault."""
    blocking: bool = True
    """False for a warning, which does not stop a publish."""

    @classmethod
    def of_offenders(
        cls, name: str, offenders: Iterable[str], detail: str = "", *, blocking: bool = True
    ) -> Self:
        """A check that passes if there are none. `detail` is kept only if there are some."""
        found = list(offenders)
        return cls(name, not found, detail if found else "", len(found), 0, found, blocking)

    @property
    def blocks(self) -> bool:
        return self.blocking and not self.passed

    def __str__(self) -> str:
        verdict = "ok" if self.passed else "FAILED" if self.blocking else "warning"
        measured = ""
        if self.figure is not None and self.limit:  # a limit of 0 offenders goes without saying
            measured = f" ({self.figure:.3g}, limit {self.limit:.3g})"
        return f"{self.name}: {verdict}{measured}" + (f": {self.detail}" if self.detail else "")


class CheckError(KilnError):
    """A blocking check failed. `checks` has every result so far, passed ones too."""

    def __init__(self, headline: str, checks: Iterable[Check]) -> None:
        self.checks = list(checks)
        failed = [str(check) for check in self.checks if check.blocks]
        super().__init__(listing(headline, failed))


def require_passed(headline: str, checks: Iterable[Check]) -> None:
    results = list(checks)
    if any(check.blocks for check in results):
        raise CheckError(headline, results)
