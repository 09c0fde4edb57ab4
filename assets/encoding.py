"""What caches and training sets share: they run encoders, and another model needs a decision."""

from typing import Any

import dagster as dg

from tensorkiln.assets.group import Group
from tensorkiln.assets.runs import REBUILD_TAG
from tensorkiln.core.checks import Check, CheckError
from tensorkiln.project.file import Project
from tensorkiln.project.lineage import Entry
from tensorkiln.store.format.folder import Folder

SAME = "same_model_and_recipe"
AGREEMENT_CHECK = {"agrees_with_plain_pass": "Sampled rows match the whole model's plain pass."}


class EncodingGroup(Group[Entry]):
    verb = "encoded"

    def __init__(self, name: str, entry: Any, project: Project) -> None:
        super().__init__(name, entry, project)
        compute = project.settings.compute
        self.folder, self.pool = Folder(entry.out), compute.pool
        self.auto: bool = entry.rebuild == "auto"
        own = entry.model_dump(mode="json", include=entry.compute_fields)
        self._conditions = [own, self.auto, compute.model_dump(mode="json")]

    def exists(self) -> bool:
        return self.folder.current() is not None

    def needs_decision(self) -> bool:
        return self.exists() and not self.auto

    def conditions(self) -> object:
        return self._conditions

    def rebuilds(self, context: dg.AssetExecutionContext) -> bool:
        return self.auto or REBUILD_TAG in context.run.tags

    def undecided(self, noun: str, change: str) -> CheckError:
        detail = (
            f"{change} To accept that, run the job {self.name}_rebuild, or tensorkiln backfill "
            f"{self.name} --rebuild. Or undo the change."
        )
        return CheckError(f"The {noun} needs a decision:", [Check(SAME, False, detail)])


def not_checked(name: str) -> Check:
    """With no result, Dagster would show the check as failed."""
    return Check(name, False, "Not checked: see inputs_usable.", blocking=False)
