"""Saying what is wrong with a command line."""

import re
from collections.abc import Sequence

from cyclopts import App, CycloptsError, MissingArgumentError, UnusedCliTokensError
from pydantic import ValidationError

from tensorkiln.core.errors import InputError
from tensorkiln.core.settings import fault_of
from tensorkiln.core.wording import some, suggestion


def usage_error(app: App, arguments: Sequence[str], error: CycloptsError) -> InputError:
    # A mistyped flag comes first: cyclopts would name only the one that is then missing.
    if unknown := _unknown_flags(app, arguments):
        return InputError("\n".join(unknown))
    if isinstance(error, UnusedCliTokensError) and error.unused_tokens:
        return InputError(f"No flag takes {some(error.unused_tokens)}. See --help for the flags.")
    if isinstance(error, MissingArgumentError) and error.argument and not error.tokens_so_far:
        return InputError(f"{error.argument.name} is missing, or has no value.")
    if not isinstance(error.__cause__, ValidationError):
        return InputError(str(error))
    problems = []
    for problem in error.__cause__.errors():
        flag = "".join(f"--{str(name).replace('_', '-')}" for name in problem["loc"][:1])
        fault = fault_of(problem)
        if problem["type"] == "missing":
            problems.append(f"{flag} is missing.")
        else:
            problems.append(f"{flag}: {fault}" if flag else fault)
    return InputError("\n".join(problems))


def _unknown_flags(app: App, arguments: Sequence[str]) -> list[str]:
    _, commands, rest = app.parse_commands(list(arguments))
    if commands[-1].default_command is None:
        return []
    known = {name for one in commands[-1].assemble_argument_collection() for name in one.names}
    given = (re.split("[=.]", one)[0] for one in rest if re.match("--[A-Za-z]", one))
    return [
        f"There is no flag {flag}.{suggestion(flag, known)}"
        for flag in given
        if flag.replace("_", "-") not in known
    ]
