"""Reading `tensorkiln.yaml`."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.paths import in_bucket
from tensorkiln.core.formats import require_known_format
from tensorkiln.core.wording import first_line, listing
from tensorkiln.project.lineage import Lineage
from tensorkiln.project.problems import invalid_values, place, repeated_keys
from tensorkiln.project.schema import SECTIONS, ProjectFile, ProjectSettings

FILE_NAME = "tensorkiln.yaml"
ENVIRONMENT_VARIABLE = "TENSORKILN_PROJECT"


@dataclass(frozen=True)
class Project:
    path: Path
    settings: ProjectSettings
    """With absolute paths."""

    @property
    def state(self) -> Path:
        """Nothing in here is needed to keep or to read an artifact."""
        return self.path.parent / ".tensorkiln"

    @property
    def entries(self) -> list[tuple[str, str, Any]]:
        """The section, name and settings of each pipeline."""
        return [
            (section, name, entry)
            for section in SECTIONS
            for name, entry in getattr(self.settings, section).items()
        ]

    @cached_property
    def lineage(self) -> Lineage:
        sections = {name: section for section, name, _ in self.entries}
        return Lineage({name: entry for _, name, entry in self.entries}, sections)


def load_project(location: str | os.PathLike[str]) -> Project:
    """`location` is the project file, or its folder."""
    path = Path(os.path.abspath(location))
    path = path / FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise InputError(
            f"There is no project file at {path}. Name its folder with --project, or make one "
            "with `tensorkiln init DIR`."
        )
    nodes, content = _parse(path)
    if isinstance(content, dict):
        require_known_format(path, content.get("format", 1), 1)
        # A section whose lines are all commented out is empty.
        known = ProjectFile.model_fields
        content = {key: one for key, one in content.items() if one is not None or key not in known}
    problems = list(repeated_keys(nodes))
    try:
        settings = ProjectFile.model_validate({} if content is None else content)
    except ValidationError as error:
        problems += invalid_values(nodes, ProjectFile, error)
    else:
        project = Project(path, _resolved(settings, path.parent))
        problems += _clashes(project, nodes) or [
            f"{place(nodes, where)}: {problem}" for where, problem in project.lineage.problems()
        ]
    if problems:
        raise InputError(listing(f"{path} needs correcting:", problems))
    return project


def _parse(path: Path) -> tuple[yaml.Node | None, Any]:
    text = path.read_bytes()
    try:
        return yaml.compose(text, yaml.SafeLoader), yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{path}{line}: not valid YAML: {error.problem}. Indent with spaces, and put quotes "
            "around a value that has `*`, `:` or `#`."
        ) from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = first_line(error)
        raise InputError(f"{path}: not valid YAML: {reason}. Save it as UTF-8 text.") from error


def _resolved(value: Any, folder: Path, key: str = "") -> Any:
    if isinstance(value, BaseModel):
        resolved = {name: _resolved(one, folder, name) for name, one in value}
        changed = {name: one for name, one in resolved.items() if one != getattr(value, name)}
        return value.model_copy(update=changed)
    if isinstance(value, dict):
        return {name: _resolved(one, folder) for name, one in value.items()}
    if isinstance(value, list):
        return [_resolved(one, folder) for one in value]
    if isinstance(value, Path):
        return value if in_bucket(value) else folder / os.path.expanduser(value)
    # A model is a hub name, unless it is there or is spelled as a path.
    named = key in ("model", "pipeline", "features") and isinstance(value, str)
    if named and (value.startswith((".", "~")) or os.path.exists(folder / value)):
        return str(folder / os.path.expanduser(value))
    return value


def _clashes(project: Project, nodes: yaml.Node | None) -> list[str]:
    names: dict[str, str] = {}
    outputs: dict[str, str] = {}
    problems = []
    for section, name, entry in project.entries:
        if names.setdefault(name, section) != section:
            where = place(nodes, [section, name])
            problems.append(f"{where}: {names[name]} has this name too. Rename one.")
        if name.endswith("_") and name[:-1] in project.lineage.entries:
            where = place(nodes, [section, name])
            problems.append(f"{where}: its jobs and the steps of {name[:-1]} clash. Rename one.")
        output = os.path.realpath(getattr(entry, SECTIONS[section]))
        if outputs.setdefault(output, name) != name:
            where = place(nodes, [section, name, SECTIONS[section]])
            problems.append(f"{where}: {outputs[output]} writes there too. Choose another folder.")
    return problems
