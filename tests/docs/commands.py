"""Writes docs/commands.md from the commands' own help. `make docs` runs it."""

import re

from tensorkiln.cli.main import _app
from tests.docs.pages import ROOT

PAGE = ROOT / "docs/commands.md"
_OPENING = """\
# Commands and flags

This page is generated from the code by `make docs`, and `--help` prints the same text. Every flag \
is accepted with dashes or with underscores. In a [project file](projects.md#the-project-file), an \
entry's keys are the flags of its command.

"""


def generated():
    text = _app().generate_docs()
    text = re.sub(r" \*\[default: (False|\\\[\\\])\]\*", "", text[text.index("**Commands**") :])
    # cyclopts puts the running program's name into a nested command's usage.
    text = re.sub(r"(?m)^(tensorkiln cache \w+) .*?(?=--\w|\[OPTIONS)", r"\1 ", text)
    return _OPENING + text.rstrip() + "\n"


if __name__ == "__main__":
    PAGE.write_text(generated())
