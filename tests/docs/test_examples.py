"""Each page's commands and examples, run in order in a new demo folder."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tensorkiln.project.scaffold import create_project
from tests.docs.pages import PAGES, Block, blocks

WITH_EXAMPLES = [page for page in PAGES if any(block.runs for block in blocks(page))]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    create_project(folder, demo=True)
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch, cli, capsys):
    """Runs a block as a shell or an interpreter would, and checks what its comments promise."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in ("DAGSTER_HOME", "TENSORKILN_PROJECT"):
        monkeypatch.delenv(name, raising=False)
    namespace = {}

    def run_line(line, fails):
        program, *arguments = shlex.split(line, comments=True)
        if program == "cd":
            monkeypatch.chdir(*arguments)
        elif program == "export":
            for argument in arguments:
                monkeypatch.setenv(*argument.replace("$PWD", os.getcwd()).split("=", 1))
        elif program != "tensorkiln":
            subprocess.run(["bash", "-c", line], check=True)
        elif arguments[0] != "ui":  # it never ends, and test_ui.py runs it
            outcome = cli(*arguments, status=int(fails))
            return outcome.out + outcome.err
        return ""

    def run_block(block):
        if block.language == "python":
            exec(block.text, namespace)
            printed = capsys.readouterr().out.splitlines()
            for promised in re.findall(r"# prints: (.*)", block.text):
                assert promised in printed
            return
        for line in block.lines:
            how, promised = (re.findall(r"# (prints|fails): (.*)", line) or [("", "")])[0]
            output = run_line(line, how == "fails")
            assert promised in output, line

    return run_block


@pytest.mark.hub
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_do_what_the_page_says(page, demo, run, tmp_path):
    shutil.copytree(demo, tmp_path, dirs_exist_ok=True)
    for block in blocks(page):
        if block.runs:
            run(block)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("python", "print(1)  # prints: 2"),
        ("sh", "tensorkiln init new  # prints: something else"),
        ("sh", "tensorkiln init new  # fails: Wrote"),
        ("sh", "tensorkiln status"),
    ],
)
def test_a_false_example_is_caught(run, language, text):
    with pytest.raises(AssertionError):
        run(Block(language, text, True))
