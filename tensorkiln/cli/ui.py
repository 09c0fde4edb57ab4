from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from tensorkiln.cli.projects import ProjectFlag

PortFlag = Annotated[
    int, Parameter(help="The port on 127.0.0.1.", validator=validators.Number(gte=1, lte=65535))
]


def ui(*, project: ProjectFlag = Path(), port: PortFlag = 3000) -> None:
    """Serve the project in Dagster on 127.0.0.1, with its sensors running, until Ctrl-C."""
    from tensorkiln.project.file import load_project
    from tensorkiln.project.server import serve

    serve(load_project(project), port)
