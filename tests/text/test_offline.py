"""Offline, a file that was never downloaded is unknown, which is not the same as absent."""

import shutil

import pytest
from huggingface_hub import constants

from tensorkiln.core.hub import find_model

COMMIT = "a" * 40


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """`studio/model` in the hub's cache, as another program left it."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub/models--studio--model"


def mark_absent(repository, file):
    path = repository / ".no_exist" / COMMIT / file
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def test_a_pipeline_whose_index_was_never_downloaded(embed, tiny_model, repository):
    for part in ("text_encoder", "tokenizer"):
        shutil.copytree(tiny_model("qwen3"), repository / "snapshots" / COMMIT / part)

    def run(*flags, status=0):
        flags = ("--revision", COMMIT, "--dry-run", *flags)
        return embed({"a": "a fox"}, *flags, model="studio/model", status=status).err

    assert "model_index.json, which decides the recipe, was never downloaded" in run(status=2)
    assert "warning" not in run("--recipe", "z-image")
    mark_absent(repository, "model_index.json")
    assert "gets the default recipe" in run()


def test_a_template_that_was_never_downloaded(embed, tiny_model, repository):
    shutil.copytree(tiny_model("bert"), repository / "snapshots" / COMMIT)
    flags = ["--revision", COMMIT, "--dry-run"]
    run = embed({"a": "a fox"}, *flags, model="studio/model")
    assert "cannot be known whether studio/model has 'chat_template.jinja'" in run.err
    mark_absent(repository, "chat_template.jinja")
    assert "warning" not in embed(None, *flags, model="studio/model").err


@pytest.mark.hub
def test_a_model_that_was_listed_once_is_known_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    online = find_model("openai-community/gpt2")
    assert "model.safetensors" in online.files
    assert not list(tmp_path.rglob("*.safetensors"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = find_model(online.name)
    assert offline.files == online.files
    assert not offline.is_unknown("model_index.json")
