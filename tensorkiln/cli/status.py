from pathlib import Path

from tensorkiln.cli.shared.output import JsonFlag
from tensorkiln.cli.shared.projects import Names, ProjectFlag, named_groups, show_statuses


def status(*names: Names, project: ProjectFlag = Path(), json: JsonFlag = False) -> None:
    """Say what is fresh, missing or stale, and why. It changes nothing."""
    from tensorkiln.project.file import load_project

    loaded = load_project(project)
    show_statuses(loaded, named_groups(loaded, names), as_json=json)
