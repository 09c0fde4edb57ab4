"""A project as version 0.1.0 left it: its file, its prompt cache and its sensor's cursor."""

import shutil
from pathlib import Path

from tensorkiln import Cache
from tests.tiny import assert_holds, write_prompts

SAMPLE = Path(__file__).with_name("written_by_0_1_0")
FIRST = {"fox": "a red fox", "cat": "一只猫 🐈"}
SECOND = FIRST | {"fox": "a grey fox", "owl": "an owl"}


def test_every_version_opens_whole():
    assert_holds(Cache(SAMPLE / "cache", verify=True), SAMPLE / "model", SECOND)
    assert_holds(Cache(SAMPLE / "cache", "first", verify=True), SAMPLE / "model", FIRST)


def test_it_is_fresh_and_goes_on_from_its_cursor(project, cli):
    shutil.copytree(SAMPLE, project.root, dirs_exist_ok=True)
    cache, version = project.root / "cache", Cache(SAMPLE / "cache").version
    assert project.status("train")["state"] == "fresh"
    cli("cache", "verify", cache)

    project._sensor_cursors["train"] = (SAMPLE / "cursor.json").read_text()
    assert all(success for _, success in project.settle("train"))
    assert project.metadata("train", "cache")["encoded"] == 0
    assert Cache(cache).version == version

    write_prompts(project.root / "prompts.jsonl", SECOND | {"hen": "a hen"})
    assert project.run("backfill").json["pipelines"]["train"]["counts"]["encoded"] == 1
    assert_holds(Cache(cache), SAMPLE / "model", SECOND | {"hen": "a hen"})
