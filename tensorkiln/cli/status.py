from pathlib import Path

from tensorkiln.cli.output import JsonFlag
from tensorkiln.cli.projects import Names, ProjectFlag, named_workflows, show_statuses


def status(*names: Names, project: ProjectFlag = Path(), json: JsonFlag = False) -> None:
    """Say what is fresh, missing or stale, and why. It changes nothing."""
    from tensorkiln.project.file import load_project

    loaded = load_project(project)
    show_statuses(loaded, named_workflows(loaded, names), as_json=json)
