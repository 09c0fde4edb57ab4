"""A chat template is found wherever transformers keeps one, and what it ignores is named."""

import json
import shutil

import pytest

from tensorkiln import Cache
from tests.tiny import CHAT_TEMPLATE, assert_holds

FOX = {"fox": "a red fox"}
OF_PARTS = CHAT_TEMPLATE.replace(
    "{{ m.content }}", "{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}"
)


@pytest.fixture
def model(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    return model


def write(path, template):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"chat_template": template}) if path.suffix == ".json" else template)


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, OF_PARTS], ids=["text", "parts"])
@pytest.mark.parametrize(
    "file",
    [
        "chat_template.jinja",
        "chat_template.json",
        "processor_config.json",
        "additional_chat_templates/default.jinja",
    ],
)
def test_a_template_is_used_and_followed(embed, model, tiny_model, tmp_path, file, template):
    write(model / file, template)
    embed(FOX, "--system", "Look.", model=model)
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), FOX, system="Look.")
    write(model / file, template + "!")
    assert "another model or recipe" in embed(None, "--system", "Look.", model=model, status=2).err


def test_a_pipelines_tokenizer_has_its_own_folder_of_templates(embed, model, tiny_model, tmp_path):
    for part in ("text_encoder", "tokenizer"):
        shutil.copytree(model, tmp_path / "pipeline" / part)
    template = tmp_path / "pipeline/tokenizer/additional_chat_templates/default.jinja"
    write(template, CHAT_TEMPLATE)
    assert "has no model_index.json" in embed(FOX, model=tmp_path / "pipeline").err
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), FOX)
    write(template, CHAT_TEMPLATE + "!")
    assert "chat_template: was" in embed(None, model=tmp_path / "pipeline", status=2).err


def test_the_tokenizers_template_goes_before_the_processors(embed, model, tiny_model, tmp_path):
    write(model / "chat_template.jinja", CHAT_TEMPLATE)
    write(model / "chat_template.json", "{{ messages[0].content }}")
    assert "another chat template, which is not used" in embed(FOX, model=model).err
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), FOX)


def test_a_template_that_is_not_asked_for_is_no_part_of_the_cache(embed, model):
    embed(FOX, "--template", "none", model=model)
    write(model / "chat_template.json", CHAT_TEMPLATE)
    assert embed(None, "--template", "none", model=model).json["encoded"] == 0


def test_named_templates_with_no_default(embed, model):
    write(model / "additional_chat_templates/rag.jinja", CHAT_TEMPLATE)
    assert "only named chat templates" in embed(FOX, model=model, status=2).err


def test_a_template_that_drops_the_prompt_is_refused(embed, model):
    write(model / "chat_template.jinja", "{{ messages[0].value }}Go.")
    assert "leaves the prompt out" in embed(FOX, model=model, status=2).err


def test_what_a_template_ignores_is_named(embed, model):
    write(model / "chat_template.jinja", "{{ messages[-1].content }}{{ mood }}")
    flags = ["--system", "Look.", "--template-arguments.mod", "x", "--template-arguments.mood", "x"]
    run = embed(FOX, "--dry-run", *flags, model=model)
    assert "--system is not used" in run.err
    assert "--template-arguments 'mod': not used" in run.err


@pytest.mark.parametrize(
    "templates", [{"default": CHAT_TEMPLATE}, [{"name": "default", "template": CHAT_TEMPLATE}]]
)
def test_a_processor_with_several_templates(embed, model, tiny_model, tmp_path, templates):
    write(model / "processor_config.json", templates)
    embed(FOX, model=model)
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), FOX)


def test_a_word_of_the_templates_text_is_no_variable(embed):
    flags = ["--template-arguments.think", "false", "--template-arguments.truncation", "true"]
    assert "'think', 'truncation': not used" in embed(FOX, "--dry-run", *flags).err
    flags = ["--template-arguments.continue_final_message", "true"]
    flags += ["--template-arguments.add_generation_prompt", "false"]
    assert "not used" not in embed(None, "--dry-run", *flags).err
