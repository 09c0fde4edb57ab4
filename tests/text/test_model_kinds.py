"""Checkpoints as they are published, whose text encoder takes some finding."""

import json
import os
import shutil

import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing

from tensorkiln import Cache
from tensorkiln.core.hub import find_model
from tensorkiln.text import model_files, reference
from tests.tiny import CHAT_TEMPLATE, PROMPTS, error, make_tokenizer

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
TEXT = SIZES | {"num_attention_heads": 2, "vocab_size": 264, "initializer_range": 0.2}
TEXT |= {"pad_token_id": 1, "bos_token_id": 257, "eos_token_id": 258}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 16}
TOWERS = {
    "text_config": TEXT,
    "vision_config": SIZES | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8},
}


def saved(folder, kind, config, **sizes):
    torch.manual_seed(0)
    model = getattr(transformers, kind)(getattr(transformers, config)(**sizes)).eval()
    model.save_pretrained(folder)
    make_tokenizer(None).save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "config", "sizes", "part"),
    [
        ("CLIPModel", "CLIPConfig", TOWERS, "text_model"),
        ("SiglipModel", "SiglipConfig", TOWERS, "text_model"),
        (
            "LongT5EncoderModel",
            "LongT5Config",
            {"vocab_size": 264, "d_model": 32, "d_ff": 32, "num_layers": 2, "num_heads": 2},
            "encoder",
        ),
        (
            "T5GemmaForConditionalGeneration",
            "T5GemmaConfig",
            {"encoder": DECODER, "decoder": DECODER | {"hidden_size": 64}, "vocab_size": 264},
            "model.encoder",
        ),
    ],
)
def test_the_text_encoder_within_a_larger_model(embed, tmp_path, kind, config, sizes, part):
    encoder = saved(tmp_path / "model", kind, config, **sizes).get_submodule(part)
    embed({"fox": "a red fox", "owl": "an owl"}, model=tmp_path / "model")
    ids = make_tokenizer()("a red fox", return_tensors="pt")
    with torch.no_grad():
        expected = encoder(**ids).last_hidden_state[0]
    assert error(Cache(tmp_path / "cache").get("fox"), expected) < 0.005


@pytest.mark.parametrize(("family", "most"), [("Bert", 20), ("Roberta", 18)])
def test_a_long_prompt_takes_every_learned_position(embed, tmp_path, family, most):
    model = tmp_path / "model"
    saved(model, f"{family}Model", f"{family}Config", **TEXT, max_position_embeddings=20)
    embed({"long": PROMPTS["long"]}, model=model)
    assert len(Cache(tmp_path / "cache").get("long")) == most


def test_a_template_that_writes_its_own_bos(embed, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    tokenizer = make_tokenizer(CHAT_TEMPLATE)
    tokenizer.bos_token = "<|im_start|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", tokenizer.bos_token_id)]
    )
    tokenizer.save_pretrained(model)
    chat = [{"role": "user", "content": "a fox"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, enable_thinking=True)

    assert "two BOS tokens" in embed({"a": "a fox"}, model=model).err
    assert len(Cache(tmp_path / "cache").get("a")) == len(ids["input_ids"]) + 1
    assert "BOS" not in embed(None, "--special-tokens", "none", "--rebuild", model=model).err
    assert len(Cache(tmp_path / "cache").get("a")) == len(ids["input_ids"])


def test_an_adapter_that_appears_beside_the_weights_is_refused(embed, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    embed({"a": "a fox"}, model=model)
    (model / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    assert "Merge it" in embed(None, model=model, status=2).err


def test_a_sentencepiece_tokenizer_names_its_reader(embed, tiny_model, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_model("t5"), tmp_path / "model")
    (model / "tokenizer.json").rename(model / "spiece.model")
    monkeypatch.setattr(model_files, "find_spec", lambda _: None)
    assert "pip install sentencepiece" in embed({"a": "a fox"}, model=model, status=2).err


def test_a_prompt_too_large_for_the_plain_pass_is_explained(embed, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(reference, "plain_pass", too_large)
    assert "Lower --max-length" in embed(PROMPTS, status=1).err


@pytest.mark.hub
def test_a_hub_model_that_was_found_once_is_found_offline(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    online = find_model("openai-community/gpt2")
    online.path("config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = find_model(online.name)
    assert (offline, offline.files) == (online, ["config.json"])


def test_a_tokenizer_that_transformers_corrects_by_name_is_another_one(
    embed, tiny_model, tmp_path, monkeypatch
):
    import huggingface_hub as hub

    model = shutil.copytree(tiny_model(), tmp_path / "model")
    config = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(
        json.dumps(config | {"tokenizer_class": "GPT2Tokenizer"})
    )
    monkeypatch.setattr(hub.HfApi, "list_repo_files", lambda *_, **__: os.listdir(model))
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: None)
    monkeypatch.setattr(hub, "hf_hub_download", lambda _, file, revision: model / file)
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, **__: "there")
    embed({"a": "a fox"}, model=model)
    assert embed(None, "--revision", "0" * 40, model="studio/plain").json["encoded"] == 0
    run = embed(None, "--revision", "1" * 40, model="deepseek-ai/deepseek-coder-1b", status=2)
    assert "corrected_tokenizer: was unset" in run.err


def test_a_model_that_cannot_run_at_all_is_explained(embed, monkeypatch):
    def failing(*_):
        raise ValueError("no attention layer")

    monkeypatch.setattr(reference, "plain_pass", failing)
    assert "plain forward pass: no attention layer." in embed(PROMPTS, status=1).err
