"""Models that version 0.1.0 read in another way. The caches that it made of them go on."""

import json
import shutil

import pytest

from tests.store.format1 import MODEL, SAMPLES, copy_of

MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "pooling", "type": "sentence_transformers.models.Pooling"},
]


def with_model(name, tmp_path, model, files):
    """The command for a sample cache, with these files added to a copy of its model."""
    command, folder = copy_of(name, tmp_path), shutil.copytree(model, tmp_path / "model")
    for file, content in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    return [folder if argument == model else argument for argument in command]


@pytest.mark.parametrize(
    ("name", "model", "files", "named"),
    [
        ("tagged", MODEL, {"model_index.json": {"_class_name": "WanAnimatePipeline"}}, "wan"),
        ("tagged", MODEL, {"model_index.json": {"_class_name": "FluxControlNetPipeline"}}, "t5"),
        ("pooled", SAMPLES / "bert", {"modules.json": MODULES, "pooling/config.json": {}}, "pool"),
    ],
)
def test_it_stays_fresh_also_once_migrated(name, model, files, named, cli, tmp_path):
    command = with_model(name, tmp_path, model, files)
    for encoded in range(3):
        done = cli(*command, "--json")
        assert done.json["encoded"] == min(encoded, 1)
        assert named in done.err.partition("Version 0.1.0 made")[2].partition("\n")[0]
        with (tmp_path / f"{name}.jsonl").open("a") as file:
            print(json.dumps({"id": f"new{encoded}", "prompt": f"new {encoded}"}), file=file)


def test_another_recipe_gets_todays_choices(cli, tmp_path):
    index = {"model_index.json": {"_class_name": "WanAnimatePipeline"}}
    command = with_model("tagged", tmp_path, MODEL, index)
    assert "is now 'wan'" in cli(*command, "--drop-tokens", 1, status=2).err
