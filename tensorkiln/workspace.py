"""The code location that `tensorkiln ui` and `workspace.yaml` serve."""

import os
from pathlib import Path

import dagster as dg

from tensorkiln.core.quiet import quieten_libraries
from tensorkiln.definitions import project_definitions
from tensorkiln.project.file import ENVIRONMENT_VARIABLE, FILE_NAME
from tensorkiln.project.scaffold import create_project


def _project() -> Path:
    if named := os.environ.get(ENVIRONMENT_VARIABLE):
        return Path(named)
    demo = Path("demo")
    if not (demo / FILE_NAME).exists():
        create_project(demo, demo=True)
    return demo


quieten_libraries()
# Set here, not in `project_definitions`, where it would override a team's own executor.
defs = dg.Definitions.merge(
    project_definitions(_project()), dg.Definitions(executor=dg.in_process_executor)
)
