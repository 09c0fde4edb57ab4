import json
from pathlib import Path

import pytest

from tensorkiln.prompts.settings import PromptSettings
from tensorkiln.prompts.table import read_prompts


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    """`content` is the file's text, or a mapping of id to prompt to write as JSONL."""
    if isinstance(content, dict):
        rows = ({"id": key, "prompt": value} for key, value in content.items())
        content = "".join(json.dumps(row) + "\n" for row in rows)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(*prompts, parsed=None, keep=True, **options):
    return read_prompts(PromptSettings(prompts=prompts, **options), parsed, keep=keep)


def pairs(table):
    return list(zip(table.rows["id"].to_pylist(), table.rows["text"].to_pylist(), strict=True))
