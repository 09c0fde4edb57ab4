import shlex
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tensorkiln.cli.shared.output import JsonFlag, show
from tensorkiln.core.files.paths import local_path, output_path


def init(
    folder: Annotated[Path, Parameter(help="The project's folder.")],
    /,
    *,
    demo: Annotated[bool, Parameter(help="Add small inputs and example scripts.")] = False,
    json: JsonFlag = False,
) -> None:
    """Make a project folder with a commented tensorkiln.yaml."""
    from tensorkiln.project.file import FILE_NAME
    from tensorkiln.project.scaffold import create_project

    folder = local_path(output_path(folder))
    create_project(folder, demo=demo)
    where = f"--project {shlex.quote(str(folder))}"
    first = "" if demo else f"Put prompt files in {folder / 'prompts'}. "
    text = (
        f"Wrote {folder / FILE_NAME}. {first}Then:\n"
        f"  tensorkiln backfill {where}   # build once\n"
        f"  tensorkiln ui {where}         # or keep it built, and watch"
    )
    show({"project": folder / FILE_NAME}, text, as_json=json)
