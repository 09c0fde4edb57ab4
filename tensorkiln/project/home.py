"""The Dagster instance that a project's runs are recorded in."""

import os
from importlib.resources import files
from pathlib import Path

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.atomic import replacing
from tensorkiln.project.file import Project


def dagster_home(project: Project) -> Path:
    """`DAGSTER_HOME` as it is, where that is set; else a folder in the project."""
    if named := os.environ.get("DAGSTER_HOME"):
        home = Path(named).expanduser().absolute()
        if not home.is_dir():
            raise InputError(f"DAGSTER_HOME is {named}, which is not a folder. Make or unset it.")
        return home
    home = project.state / "dagster"
    if not (home / "dagster.yaml").exists():
        home.mkdir(parents=True, exist_ok=True)
        (project.state / ".gitignore").write_text("*\n")
        with replacing(home / "dagster.yaml") as temporary:
            temporary.write_bytes(files(__package__).joinpath("dagster.yaml").read_bytes())
    return home
