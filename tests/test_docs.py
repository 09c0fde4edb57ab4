"""The manual's links, command lines and project files match the product."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

import tensorkiln
from tensorkiln.cli.main import _app
from tensorkiln.project.schema import ProjectFile

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in PAGES for block in pattern.findall(page.read_text())]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_command_lines_parse():
    lines = "\n".join(blocks("(?:sh|bash|console)")).replace("\\\n", " ")
    commands = re.findall(r"(?:^|-m )tensorkiln (.*)", lines, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        _app().parse_args(shlex.split(command, comments=True), exit_on_error=False)


def test_project_files_are_valid():
    examples = [yaml.safe_load(block) for block in blocks("yaml") if "dagster.yaml" not in block]
    assert len(examples) > 4
    for example in examples:
        ProjectFile.model_validate(example)


def test_the_public_api_is_listed():
    page = (ROOT / "docs/architecture.md").read_text()
    assert all(f"`{name}`" in page and getattr(tensorkiln, name) for name in tensorkiln.__all__)
