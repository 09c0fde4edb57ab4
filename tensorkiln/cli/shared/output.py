"""What every command shares: flattened settings, the common flags, and printing a result."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tensorkiln.core.files.paths import as_path

FLAGS = Parameter(name="*")
"""Marks a settings class whose fields become the command's flags."""
OUT = Parameter(alias="--out")
"""Lets every command name its output as `embed` does."""

Dir = Annotated[
    Path, Parameter(help="The cache folder.", converter=lambda _, given: as_path(given[0].value))
]
JsonFlag = Annotated[bool, Parameter(help="Print the result as one JSON object.")]
DryRunFlag = Annotated[bool, Parameter(help="Say what would be done, and change nothing.")]


def show(result: Mapping[str, object], text: str, *, as_json: bool) -> None:
    print(json.dumps(result, default=str) if as_json else text, flush=True)
