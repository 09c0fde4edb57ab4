"""One entry's output as another's input: the references, and the order that they imply.

A new kind of reference is a class here, and a field of that type in an entry's settings.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import NonNegativeInt

from tensorkiln.checkpoints.series import newest_release
from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.settings import Settings
from tensorkiln.core.wording import some, suggestion

Entry = TypeVar("Entry", bound=Settings)


class Reference(Settings):
    """Stands in an entry for a folder that another entry publishes."""

    section: ClassVar[str]
    asset: ClassVar[str]
    """The other entry's section, and its asset that makes the folder."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def moves(self) -> bool:
        """Whether whatever the other entry publishes next takes its place."""
        return True

    @abstractmethod
    def find(self, entry: Any) -> tuple[Path | None, bool]:
        """The folder, if there is one yet, and whether the entry has work to do on it first."""


class ReleaseReference(Reference):
    section = "checkpoints"
    asset = "converted"

    release: str
    epoch: NonNegativeInt | None = None

    @property
    def name(self) -> str:
        return self.release

    @property
    def moves(self) -> bool:
        return self.epoch is None

    def find(self, entry: Any) -> tuple[Path | None, bool]:
        return newest_release(entry, self.epoch)

    def __str__(self) -> str:
        which = "the newest release" if self.epoch is None else f"epoch {self.epoch}"
        return f"{which} of {self.release}"


def references(entry: Settings) -> dict[str, Reference]:
    return {key: value for key, value in entry if isinstance(value, Reference)}


@dataclass(frozen=True)
class Lineage:
    entries: Mapping[str, Settings]
    sections: Mapping[str, str]
    """Both by the entries' names."""

    def needs(self, name: str) -> list[str]:
        return [reference.name for reference in references(self.entries[name]).values()]

    def in_order(self, names: Iterable[str]) -> list[str]:
        """These and all that they need, each after what it needs, and otherwise as given."""
        order = (one for name in names for one in [*self.in_order(self.needs(name)), name])
        return list(dict.fromkeys(order))

    def resolved(self, entry: Entry) -> Entry:
        """With a folder in place of each reference."""
        folders = {}
        for key, reference in references(entry).items():
            if (folder := reference.find(self.entries[reference.name])[0]) is None:
                raise InputError(
                    f"It waits for {reference.name}: {key} is {reference}, which is not published. "
                    f"Run `tensorkiln backfill {reference.name}`."
                )
            folders[key] = str(folder)
        return entry.model_copy(update=folders)

    def waits_for(self, name: str) -> list[Reference]:
        """Those that are not published yet, or are about to be replaced."""
        return list(filter(self._is_due, references(self.entries[name]).values()))

    def is_replaced(self, reference: Reference) -> bool:
        """Whether another folder is about to take the place of a sound one."""
        return all(reference.find(self.entries[reference.name]))

    def problems(self) -> Iterator[tuple[list[str], str]]:
        """Each with its place in the project file."""
        try:
            TopologicalSorter({name: self.needs(name) for name in self.entries}).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            problem = f"this is a cycle: {' needs '.join(cycle)}. Name another entry."
            yield [self.sections[cycle[0]], cycle[0]], problem
            return
        for name, entry in self.entries.items():
            for key, reference in references(entry).items():
                fitting = [one for one in self.entries if self.sections[one] == reference.section]
                if reference.name not in fitting:
                    remedy = f" It has {some(fitting)}." if fitting else " Add one."
                    problem = f"{reference.section} has no entry {reference.name!r}."
                    problem += suggestion(reference.name, fitting) or remedy
                    yield [self.sections[name], name, key], problem

    def _is_due(self, reference: Reference) -> bool:
        try:
            return reference.find(self.entries[reference.name])[1]
        except (KilnError, OSError):  # its own status says what is wrong
            return True
