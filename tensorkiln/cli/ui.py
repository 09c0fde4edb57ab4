from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from tensorkiln.cli.shared.projects import ProjectFlag

PortFlag = Annotated[
    int, Parameter(help="The port on 127.0.0.1.", validator=validators.Number(gte=1, lte=65535))
]


def ui(*, project: ProjectFlag = Path(), port: PortFlag = 3000) -> None:
    """Serve the project in Dagster on 127.0.0.1, with its sensors running, until Ctrl-C."""
    from tensorkiln.definitions import groups_of
    from tensorkiln.jobs.instance import add_first_partitions
    from tensorkiln.project.file import load_project
    from tensorkiln.project.server import serve

    serve(load_project(project), port, lambda one: add_first_partitions(one, groups_of(one)))
