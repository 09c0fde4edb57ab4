import json
import os
import pty
import subprocess
import sys

import pytest

from tensorkiln.cli.main import COMMANDS


def test_no_help_imports_anything_heavy():
    program = f"""
import sys
from tensorkiln.cli.main import main

assert not any(main([*command, "--help"]) for command in [[], *zip({list(COMMANDS)})])
print(sorted({{"torch", "transformers", "dagster"}} & set(sys.modules)))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.endswith("[]\n")
    assert all(f"tensorkiln {command}" in output for command in COMMANDS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["embd"], "embed"),
        (["embed", "--model", "m"], "--out is missing"),
        (["embed", "--model", "m", "--prompt", "p"], "no flag --prompt. Did you mean --prompts?"),
        (["convert", "--ckpt_path", "gone", "--out", "o"], "gone: no such folder"),
        (["probe", "--hy-root", "gone", "--out", "o"], "gone is not a folder"),
        (["embed", "--model", "m", "--out", "o", "--prompts", "p", "--device", "tpu"], "cuda"),
        (["embed", "--model", "m", "--out", "o", "--prompts", "p", "--shard_size", "x"], "--shard"),
        (["embed", "--model", "m", "--out", "o", "--prompts", "nothing-*.csv"], "matches no file"),
    ],
)
def test_bad_usage_is_status_2_and_one_json_object(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    run = cli(*arguments, "--json", status=2)
    assert message in run.err
    assert message in json.loads(run.out)["error"]
    assert not list(tmp_path.iterdir())


def test_a_terminal_gets_a_bar_with_rate_and_time_left():
    program = """
from tensorkiln.core.progress import progress

with progress("Encoding [x]", 10, "prompts") as advance:
    advance(4)
"""
    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "120"}
    subprocess.run([sys.executable, "-c", program], stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 65_536).decode()
    os.close(ours)
    os.close(theirs)
    assert all(part in shown for part in ("Encoding [x]", "4 of 10 prompts", "/s", "left"))
