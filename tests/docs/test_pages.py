"""The manual's links, command lines and project files match the product."""

import re
import shlex

import pytest
import yaml

import tensorkiln
from tensorkiln.cli.main import COMMANDS, _app
from tensorkiln.project.schema import ProjectFile
from tests.docs.commands import PAGE, generated
from tests.docs.pages import PAGES, ROOT, blocks

CACHE_COMMANDS = ["info", "ls", "diff", "verify", "repair", "gc", "tag", "adopt", "copy"]
# Those of pip, torchrun and Dagster.
OTHERS = {"--no-deps", "--nproc-per-node", "--select", "--partition-range", "--all", "--noprompt"}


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
    lines = "\n".join(line for one in blocks(*PAGES) if one.language == "sh" for line in one.lines)
    commands = re.findall(r"(?:^|-m )tensorkiln (.*)", lines, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        _app().parse_args(shlex.split(command, comments=True), exit_on_error=False)


def test_project_files_are_valid():
    texts = [block.text for block in blocks(*PAGES) if block.language == "yaml"]
    examples = [yaml.safe_load(text) for text in texts if "dagster.yaml" not in text]
    assert len(examples) > 4
    for example in examples:
        ProjectFile.model_validate(example)


def test_the_reference_of_flags_is_current():
    assert PAGE.read_text() == generated(), "Run `make docs`."


def test_the_public_api_is_listed():
    page = (ROOT / "docs/formats.md").read_text()
    assert all(f"`{name}`" in page and getattr(tensorkiln, name) for name in tensorkiln.__all__)


def test_every_flag_that_is_named_exists():
    app = _app()
    commands = [*(app[name] for name in COMMANDS), *(app["cache"][name] for name in CACHE_COMMANDS)]
    ours = {
        name
        for command in commands
        if command.default_command
        for argument in command.assemble_argument_collection()
        for name in argument.names
    }
    for page in PAGES:
        if page.stem not in ("benchmarks", "operations"):
            named = set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", page.read_text()))
            assert named - ours - {"--help"} <= OTHERS, page.name
