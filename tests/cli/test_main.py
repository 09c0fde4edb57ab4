import json
import os
import pty
import subprocess
import sys

import pytest

from tensorkiln import __version__
from tensorkiln.cli.main import COMMANDS
from tests.tiny import write_prompts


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
        (["probe", "--out", "o"], "Pass --recorded FOLDER"),
        (["probe", "mine", "--recorded", "mine", "--out", "o"], "No flag takes 'mine'"),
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


def test_the_programs_version_is_no_flag_of_a_command(cli, tmp_path):
    assert cli("--version").out.strip() == __version__
    cli("--version", "cache", "info", tmp_path, status=2)
    for command in (["cache", "info", tmp_path], ["cache", "verify", tmp_path], ["status"]):
        assert "There is no flag --version" in cli(*command, "--version", "v1", status=2).err


WRITERS = [
    ["embed", "--model", "m", "--prompts", "p", "--out"],
    ["embed-media", "--model", "m", "--media", "p", "--out"],
    ["convert", "--ckpt-path", ".", "--out"],
    ["probe", "--hy-root", ".", "--out"],
    ["cache", "gc"],
    ["init"],
]


@pytest.mark.parametrize("command", WRITERS, ids=lambda command: command[0])
@pytest.mark.parametrize(
    ("path", "message"),
    [("gs://bucket/cache", "gs://bucket/cache is a URL"), ("caf\udce9", r"caf\xe9 is not UTF-8")],
    ids=["url", "latin-1"],
)
def test_an_output_that_is_no_usable_path(cli, tmp_path, monkeypatch, command, path, message):
    monkeypatch.chdir(tmp_path)
    assert message in cli(*command, path, status=2).err
    assert not list(tmp_path.iterdir())


def test_a_url_as_a_source_or_in_a_project_file(cli, tmp_path):
    flags = ["--model", "m", "--out", tmp_path / "o", "--prompts", "https://example.com/p.csv"]
    assert "https://example.com/p.csv is a URL" in cli("embed", *flags, status=2).err
    entry = "embeddings: {a: {model: m, prompts: p.csv, out: 'gs://bucket/a'}}"
    (tmp_path / "tensorkiln.yaml").write_text(entry)
    assert "gs://bucket/a is a URL" in cli("status", "--project", tmp_path, status=2).err


def test_a_tilde_that_the_shell_left_is_the_home_folder(cli, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write_prompts(tmp_path / "home/p.jsonl", {"a": "a fox"})
    cli("embed", "--model", tiny_model(), "--prompts=~/p.jsonl", "--out=~/cache")
    assert cli("cache", "info", "~/cache", "--json").json["rows"] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-removed", 3], "--max-removed is not used"),
        (["--max-skipped", 100], "--max-skipped is not used"),
        (["--fast-path", "plain", "--token-budget", 9], "--token-budget is not used"),
        (["--fast-path", "tree", "--backend", "sglang"], "--fast-path is not used"),
    ],
)
def test_a_flag_without_effect_is_named(embed, flags, message):
    assert message in embed({"a": "a fox"}, "--dry-run", *flags).err
    used = [*flags[:2], "--prune", "--on-error", "skip"]
    assert "not used" not in embed(None, "--dry-run", *used).err


def test_deleting_a_tag_takes_no_version(cli, tmp_path):
    assert "Drop --of" in cli("cache", "tag", tmp_path, "a", "--delete", "--of", "b", status=2).err


@pytest.mark.parametrize("package", ["cyclopts", "pydantic", "transformers"])
def test_a_missing_package_is_named(tiny_model, tmp_path, package):
    program = (
        f"import sys; sys.modules[{package!r}] = None; from tensorkiln.cli.main import run; run()"
    )
    prompts = write_prompts(tmp_path / "p.jsonl", {"a": "a fox"})
    flags = ["--model", tiny_model(), "--prompts", prompts, "--out", tmp_path / "out"]
    command = [sys.executable, "-c", program, "embed", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith(f"error: This command needs the Python package {package},")
