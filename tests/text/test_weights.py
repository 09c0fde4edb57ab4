"""Every weight in a model folder is used as it was meant, or is named."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tensorkiln import Cache
from tests.tiny import FAMILIES, PROMPTS, assert_holds, write_prompts

FOX = {"fox": "a red fox"}
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def taken_weights(model):
    weights = {name: one.clone() for name, one in load_file(model / "model.safetensors").items()}
    (model / "model.safetensors").unlink()
    return weights


def save(weights, path):
    (torch.save if path.suffix == ".bin" else save_file)(weights, path)


def edit_config(model, **changes):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "name",
    [
        "model.fp16.safetensors",
        "model.non_ema.safetensors",
        "pytorch_model.bin",
        "pytorch_model.fp16.bin",
        "model.safetensors.index.fp16.json",
        "model.safetensors.fp16.index.json",
        "model.fp16.safetensors.index.json",
    ],
)
def test_a_variant_is_found(embed, model, tiny_model, tmp_path, name):
    weights = taken_weights(model)
    if name.endswith(".json"):
        parts = {key: f"model.fp16-{n % 2}.safetensors" for n, key in enumerate(weights)}
        for part in set(parts.values()):
            save({key: weights[key] for key in weights if parts[key] == part}, model / part)
        (model / name).write_text(json.dumps({"weight_map": parts}))
    else:
        save(weights, model / name)
    assert "warning" not in embed(FOX, model=model).err
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), FOX)


def test_the_most_exact_variant_is_used_and_the_rest_named(embed, model, tiny_model, tmp_path):
    (model / "model.safetensors").rename(model / "model.fp32.safetensors")
    for name in ("model.fp16.safetensors", "lora.safetensors"):
        shutil.copy(tiny_model(seed=1) / "model.safetensors", model / name)
    assert "not used: 'lora.safetensors', 'model.fp16.safetensors'" in embed(FOX, model=model).err
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), FOX)


def test_the_config_may_name_the_weights(embed, model, tiny_model, tmp_path):
    shutil.copy(tiny_model(seed=1) / "model.safetensors", model / "tuned.safetensors")
    edit_config(model, transformers_weights="tuned.safetensors")
    assert "not used: 'model.safetensors'" in embed(FOX, model=model).err
    assert_holds(Cache(tmp_path / "cache"), tiny_model(seed=1), FOX)


@pytest.mark.parametrize(
    "names", [["t5xxl.safetensors"], ["model.a.safetensors", "model.b.safetensors"]]
)
def test_weights_under_unclear_names_are_pointed_out(embed, model, names):
    weights = taken_weights(model)
    for name in names:
        save(weights, model / name)
    assert f"It has {names[0]!r}" in embed(FOX, model=model, status=2).err


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float8_e4m3fn, "scale_weight"),
        (torch.float8_e4m3fn, "weight_scale_inv"),
        (torch.int8, "weight_scale"),
        (torch.int8, "SCB"),
        (torch.float8_e4m3fn, "weight._scale"),
    ],
)
def test_scales_that_nothing_would_apply_are_refused(embed, model, file, dtype, scale):
    weights, key = taken_weights(model), "model.layers.1.mlp.up_proj."
    weights[key + "weight"] = (weights[key + "weight"] * 100).to(dtype)
    save(weights | {key + scale: torch.tensor(0.01)}, model / file)
    assert key + scale in embed(FOX, "--dry-run", model=model, status=2).err


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_integers_without_any_scale_are_refused(embed, model, file):
    weights, key = taken_weights(model), "model.layers.1.mlp.up_proj.weight"
    save(weights | {key: weights[key].to(torch.int8)}, model / file)
    assert "quantised" in embed(FOX, "--dry-run", model=model, status=2).err


def test_eight_bit_floats_without_scales_are_their_own_values(embed, model, tmp_path):
    weights = {key: one.to(torch.float8_e4m3fn) for key, one in taken_weights(model).items()}
    save(weights, model / "model.safetensors")
    embed(FOX, model=model)
    save({key: one.float() for key, one in weights.items()}, model / "model.safetensors")
    assert_holds(Cache(tmp_path / "cache"), model, FOX)


@pytest.mark.parametrize("stated", [{"quant_method": "homemade"}, {"bits": 4, "group_size": 64}])
def test_a_quantisation_that_transformers_would_pass_over(embed, model, stated):
    edit_config(model, quantization_config=stated)
    assert "transformers does not know" in embed(FOX, model=model, status=2).err


@pytest.mark.parametrize(
    ("key", "remedy"),
    [
        ("model.layers.4.mlp.up_proj.weight", "config.json that belongs"),
        ("model.layers.0.self_attn.q_proj.bias", "config.json that belongs"),
        ("model.layers.0.self_attn.q_norm.weight", "config.json that belongs"),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", "merge_and_unload"),
    ],
)
def test_a_weight_within_the_encoder_that_nothing_uses(embed, model, key, remedy):
    save(taken_weights(model) | {key: torch.ones(32)}, model / "model.safetensors")
    run = embed(FOX, model=model, status=2)
    assert key.removeprefix("model.") in run.err
    assert remedy in run.err


def test_a_head_is_named_and_an_old_buffer_is_not(embed, model, tiny_model, tmp_path):
    extra = ["projector.weight", "model.layers.0.self_attn.masked_bias"]
    save(taken_weights(model) | {key: torch.ones(2) for key in extra}, model / "model.safetensors")
    [warning] = [line for line in embed(FOX, model=model).err.splitlines() if "warning" in line]
    assert warning.endswith(": 'projector'.")
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), FOX)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", POINTER.encode(), "a Git LFS pointer"),
        ("model.safetensors", b"<!DOCTYPE html><html>Sign in", "a web page"),
        ("model.safetensors", b"GGUF\x03\0\0\0", "a GGUF file"),
        ("model.safetensors", b"PK\x03\x04", "a zip archive"),
        ("model.safetensors", bytes(5000), "all zeros"),
        ("tokenizer.json", POINTER.encode(), "a Git LFS pointer"),
        ("chat_template.jinja", POINTER.encode(), "a Git LFS pointer"),
        ("config.json", b"<html>", "a web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_is_called_what_it_is(embed, model, file, content, message):
    (model / file).write_bytes(content)
    assert f"{file} is {message}" in embed(FOX, "--dry-run", model=model, status=2).err


def test_an_unfetched_vocabulary_beside_tokenizer_json_does_no_harm(embed, model, tmp_path):
    (model / "tokenizer.model").write_text(POINTER)
    embed(FOX, model=model)
    assert_holds(Cache(tmp_path / "cache"), model, FOX)


@pytest.mark.parametrize("file", ["model.safetensors", "chat_template.jinja", "config.json"])
def test_a_link_that_leads_nowhere_is_not_an_absent_file(embed, model, file):
    (model / file).unlink()
    (model / file).symlink_to("../blobs/0123")
    assert f"{file} is a link to ../blobs/0123" in embed(FOX, model=model, status=2).err


def test_a_folders_own_code_is_named(embed, model):
    edit_config(model, auto_map={"AutoModel": "modeling_both_ways.Model"})
    assert "its own code (auto_map), which is not used" in embed(FOX, model=model).err


def test_a_class_that_transformers_lacks_is_named(embed, model):
    edit_config(model, architectures=["LlamaBothWaysModel"])
    assert "saved as 'LlamaBothWaysModel'" in embed(FOX, model=model).err


def test_a_tokenizers_other_files_are_part_of_the_model(embed, model):
    (model / "bpe.codes").write_text("a b")
    embed(FOX, model=model)
    (model / "bpe.codes").write_text("b a")
    assert "tokenizer_extras: was" in embed(None, model=model, status=2).err


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_overwriting_the_weights_during_a_run_gives_a_message(model, tmp_path, file):
    save(taken_weights(model), model / file)
    program = f"""
import os
from tensorkiln.cli.main import run
from tensorkiln.text.encoder import TextEncoder

encode = TextEncoder.encode
TextEncoder.encode = lambda *given: os.truncate({str(model / file)!r}, 9) or encode(*given)
run()
"""
    flags = ["--model", model, "--prompts", write_prompts(tmp_path / "p.jsonl", PROMPTS)]
    flags += ["--out", tmp_path / "cache", "--compute-dtype", "float32"]
    command = [sys.executable, "-c", program, "embed", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("changed after this run was planned. Run again.\n")


@pytest.mark.parametrize(
    ("kind", "sizes", "most"),
    [
        ("Mpt", {"d_model": 32, "n_heads": 2, "n_layers": 2, "max_seq_len": 20}, 20),
        ("GPTJ", {"n_embd": 32, "n_head": 2, "n_layer": 2, "rotary_dim": 8, "n_positions": 20}, 20),
        (
            "Roberta",
            {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
            | {"intermediate_size": 32, "max_position_embeddings": 24, "pad_token_id": 3},
            20,
        ),
    ],
)
def test_a_position_limit_under_any_name(embed, model, tmp_path, kind, sizes, most):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(vocab_size=264, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(model)
    long = {"long": PROMPTS["long"]}
    run = embed(long, "--template", "none", "--max-length", most + 1, model=model, status=2)
    assert f"has {most} positions" in run.err
    embed(None, "--template", "none", model=model)
    assert_holds(Cache(tmp_path / "cache"), model, long, chat=False, max_length=most)


def test_a_prompt_past_the_trained_positions_is_named(embed, model):
    edit_config(model, max_position_embeddings=100)
    assert "positions that the model was trained for: 'long'." in embed(PROMPTS, model=model).err


def test_sglang_is_not_left_to_find_a_variant(embed, model):
    (model / "model.safetensors").rename(model / "model.fp16.safetensors")
    run = embed(FOX, "--backend", "sglang", "--dry-run", model=model, status=2)
    assert "cannot be told to load model.fp16.safetensors" in run.err


def test_a_lora_at_a_pipelines_root_is_named(embed, tiny_model, tmp_path):
    for part in ("text_encoder", "tokenizer"):
        shutil.copytree(tiny_model(), tmp_path / "pipeline" / part)
    (tmp_path / "pipeline/model_index.json").write_text('{"text_encoder_max_length": 77}')
    (tmp_path / "pipeline/lora.safetensors").touch()
    assert "not used: 'lora.safetensors'" in embed(FOX, model=tmp_path / "pipeline").err


def test_a_language_head_within_a_larger_model_is_no_fault(embed, model, tmp_path):
    tower = {"model_type": "clip_vision_model", "hidden_size": 8, "num_attention_heads": 1}
    tower |= {"num_hidden_layers": 1, "intermediate_size": 8, "image_size": 8, "patch_size": 8}
    text = FAMILIES["llama"][2] | {"model_type": "llama"}
    torch.manual_seed(0)
    config = transformers.LlavaConfig(vision_config=tower, text_config=text)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(model)
    assert "warning" not in embed(FOX, model=model).err
    assert_holds(Cache(tmp_path / "cache"), model, FOX)
