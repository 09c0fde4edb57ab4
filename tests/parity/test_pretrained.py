import json
import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tensorkiln.parity import loading
from tensorkiln.parity.accounting import account
from tensorkiln.parity.pretrained import PretrainedDecoder

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 40,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN = {
    "num_hidden_layers": 4,
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}


def tiny_model(family, **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | changes))


@pytest.fixture
def saved(tmp_path):
    def save(family, **changes):
        tiny_model(family, **changes).save_pretrained(tmp_path)
        return tmp_path

    return save


def assert_proven(report):
    controls = report["wrong_position_error"], report["wrong_layer_cache_error"]
    assert report["passed"]
    assert report["maximum_logit_error"] <= report["tolerance"] < min(controls)


def test_a_hybrid_of_linear_and_full_attention(cli, saved):
    report = cli("parity", saved("qwen3_5_text", **QWEN), "--json").json
    assert_proven(report)
    size = report["cache_at_context_limit"]
    assert size["shape_per_tensor_per_layer"] is None
    assert set(size["layers"][0]) == {"conv_states", "recurrent_states"}
    assert size["layers"][3] == {"keys": [1, 2, 40, 8], "values": [1, 2, 40, 8]}


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("mistral", {"sliding_window": 12}), ("qwen3_5_text", QWEN)],
)
@torch.no_grad()
def test_the_size_at_the_limit_is_that_of_a_real_cache(family, changes):
    decoder = PretrainedDecoder(tiny_model(family, **changes))
    size, check = account(decoder, 6)
    _, cache = decoder.step([3] * 40, None, 0)
    tensors = [tensor for layer in decoder.layers(cache) for tensor in layer.tensors.values()]
    assert check.passed
    assert size.float32_bytes == sum(tensor.nbytes for tensor in tensors) > 0


def test_a_control_that_cannot_apply_is_reported(cli, saved):
    outcome = cli("parity", saved("bloom"), "--context", 6)
    assert "warning: wrong_position: cannot apply" in outcome.err


def test_with_no_control_nothing_is_proven(cli, saved):
    model = saved("bloom", num_hidden_layers=1)
    report = cli("parity", model, "--context", 6, "--json", status=1).json
    assert report["maximum_logit_error"] <= report["tolerance"]
    assert report["wrong_position_error"] is report["wrong_layer_cache_error"] is None


def test_the_tolerance_follows_the_dtype_and_the_scale(cli, saved):
    def tolerance(dtype, spread):
        model = saved("llama", initializer_range=spread)
        report = cli("parity", model, "--dtype", dtype, "--context", 8, "--json").json
        assert_proven(report)
        return report["tolerance"]

    plain = tolerance("float32", 0.2)
    assert tolerance("float32", 0.02) * 5 < plain < tolerance("bfloat16", 0.2) / 100


def test_models_that_cannot_be_checked_are_refused(cli, saved, tmp_path):
    assert "neither a folder nor a hub name" in cli("parity", tmp_path / "absent", status=2).err
    assert "does not load" in cli("parity", tmp_path, status=2).err
    assert "not a causal" in cli("parity", saved("bert"), status=2).err
    assert "no tokenizer" in cli("parity", saved("llama"), "--prompt", "Hello", status=2).err
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    assert "would be random" in cli("parity", tmp_path, status=2).err


@pytest.fixture(params=["model.safetensors", "pytorch_model.bin"])
def save_weights(request, saved):
    """Saves a Llama in each format, with more tensors if any are given. Returns the file."""

    def save(**more):
        folder = saved("llama")
        state = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()} | more
        (folder / "model.safetensors").unlink()
        path = folder / request.param
        (torch.save if path.suffix == ".bin" else save_file)(state, path)
        return path

    return save


def test_weights_that_nothing_used_are_named(cli, save_weights):
    assert cli("parity", save_weights().parent, "--context", 4).err.count("warning") == 0
    # transformers reports the first, and passes over the second.
    names = ["v_head.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    path = save_weights(**{name: torch.ones(4) for name in names})
    said = cli("parity", path.parent, "--context", 4).err
    assert f"does not use these weights: {names[1]!r}, {names[0]!r}." in said


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@torch.no_grad()
def test_a_model_outlives_the_overwriting_of_its_file(save_weights):
    path = save_weights()
    decoder = loading.load(str(path.parent), "float32")
    assert str(path) not in Path("/proc/self/maps").read_text()
    os.truncate(path, 0)
    expected = tiny_model("llama").eval()(torch.tensor([[3, 4]])).logits[0]
    torch.testing.assert_close(decoder.full([3, 4], 0), expected)


def test_a_file_overwritten_while_it_loads_is_named(cli, save_weights, monkeypatch):
    path, right = save_weights(), loading._load_model
    monkeypatch.setattr(loading, "_load_model", lambda *a: (os.truncate(path, 9), right(*a))[1])
    assert f"{path} changed while it was being read" in cli("parity", path.parent, status=1).err


def test_a_file_is_called_what_it_is(cli, save_weights):
    path = save_weights()
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert f"{path} is a Git LFS pointer" in cli("parity", path.parent, status=2).err


def test_a_flag_or_a_tokenizer_that_is_not_used_is_named(cli, saved):
    (saved("llama") / "tokenizer.json").write_text("{")
    said = cli("parity", saved("llama"), "--context", 4, "--temperature", 0, "--top-k", 5).err
    assert "--top-k is not used" in said
    assert "The tokenizer in" in said


def test_a_model_that_transformers_cannot_run_is_explained(cli, saved):
    assert "fails in transformers" in cli("parity", saved("gptj"), status=2).err


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "layers", "shape"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 30, [1, 3, 8192, 64]),
        ("openai-community/gpt2", 12, [1, 12, 1024, 64]),
    ],
)
def test_real_models(cli, name, layers, shape):
    report = cli("parity", name, "--context", 6, "--json").json
    assert_proven(report)
    assert report["greedy"]["tokens"][:4] == ["Once", "Ġupon", "Ġa", "Ġtime"]
    assert (report["greedy"]["stop"], report["greedy"]["cached_positions"]) == ("context", 6)
    size = report["cache_at_context_limit"]
    assert size["shape_per_tensor_per_layer"] == shape
    assert size["scalars"] == 2 * layers * torch.Size(shape).numel()
