"""What is wrong in a project file: each problem with its line, and the nearest valid spelling."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from tensorkiln.core.settings import fault_of
from tensorkiln.core.wording import suggestion

Location = Sequence[str | int]


def repeated_keys(node: yaml.Node | None) -> Iterator[str]:
    """YAML parsers keep the last of two equal keys, which would silently drop a pipeline."""
    if not isinstance(node, yaml.MappingNode):
        return
    lines: dict[str, int] = {}
    for key, value in node.value:
        name, line = str(key.value), key.start_mark.line + 1
        if name in lines:
            yield f"line {line}: {name} is already given on line {lines[name]}. Keep one."
        lines.setdefault(name, line)
        if value.start_mark.index > key.start_mark.index:  # an alias points back
            yield from repeated_keys(value)


def invalid_values(
    root: yaml.Node | None, model: type[BaseModel], error: ValidationError
) -> list[str]:
    faults: dict[str, list[str]] = {}
    for problem in error.errors():
        location, kind, given = problem["loc"], problem["type"], problem["input"]
        fault = fault_of(problem).rstrip(".")
        if kind == "extra_forbidden":
            keys = sorted(_keys(model, location[:-1]))
            fault = "unknown key." + (
                suggestion(location[-1], keys) or f" Valid: {', '.join(keys)}"
            )
        elif kind == "missing":
            fault = f"the key {location[-1]} is missing"
        elif kind == "literal_error":
            fault += f", not {given!r}." + suggestion(given, re.findall(r"'(.*?)'", problem["msg"]))
        elif kind == "string_pattern_mismatch" and location[-1] == "[key]":
            fault = "a name is a letter, then letters, digits and underscores"
        elif kind == "string_type" and given is not None and not isinstance(given, dict | list):
            fault += ". Put it in quotes"
        elif kind in ("model_type", "dict_type"):
            fault = "this needs keys and values, indented below it"
        faults.setdefault(place(root, location), []).append(fault)
    return [f"{where}: {'; '.join(dict.fromkeys(found))}" for where, found in faults.items()]


def place(node: yaml.Node | None, location: Location) -> str:
    """The line and dotted path of as much of the location as the file has."""
    line, path = 1, []
    for step in location:
        if isinstance(node, yaml.MappingNode):
            spellings = {str(step), str(step).replace("_", "-")}
            found = [pair for pair in node.value if str(pair[0].value) in spellings]
        elif isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            found = [(item, item) for item in node.value[step : step + 1]]
        else:
            break
        if not found:
            break
        key, node = found[0]
        line = key.start_mark.line + 1
        path.append(str(step))
    return f"line {line}" + (f", {'.'.join(path)}" if path else "")


def _keys(annotation: Any, location: Location) -> set[str]:
    """The keys that are valid at this location."""
    if get_origin(annotation) is dict:
        return _keys(get_args(annotation)[1], location[1:])
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields
        if location and location[0] in fields:
            return _keys(fields[str(location[0])].annotation, location[1:])
        return set(fields)
    return {key for member in get_args(annotation) for key in _keys(member, location)}
