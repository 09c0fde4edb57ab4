import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Glm4MoeConfig, Glm4MoeForCausalLM

from tensorkiln.checkpoints.hrm.demo import save_alone
from tensorkiln.checkpoints.mapping import huggingface
from tensorkiln.core.files.atomic import remove
from tests.checkpoints.runs import (
    FIXTURE,
    failed,
    load_with_torch,
    read_json,
    same_tensors,
    weights,
)

NORM = "model.norm.weight"
ROUTER_BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
BIAS = torch.tensor([8.01, 8.02, 8.03, 7.99])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    script = Path(__file__).with_name("train_llama.py")
    subprocess.run([sys.executable, script, folder], check=True, timeout=300)
    return folder


@pytest.fixture
def state(llama):
    return load_with_torch(llama / "run" / "step-10")["model"]


@pytest.fixture
def convert_state(cli, llama, tmp_path, out):
    def call(saved, *more, status=0):
        remove(tmp_path / "dcp")
        save_alone(saved, tmp_path / "dcp")
        flags = ["--ckpt_path", tmp_path / "dcp", "--hf-config", llama / "config", "--out_dir", out]
        return cli("convert", *flags, "--verify", "load", "--json", *more, status=status)

    return call


def untied(state):
    return {name: tensor for name, tensor in state.items() if name != "lm_head.weight"}


def test_a_tied_llama_saved_by_fsdp2(cli, llama, out):
    flags = ["--ckpt_path", llama / "run", "--hf-config", llama / "config", "--out_dir", out]
    record = cli("convert", *flags, "--tokenizer_path", FIXTURE / "run/tokenizer", "--json").json
    assert len(list((llama / "run" / "step-10").glob("*.distcp"))) == 3
    assert (record["epoch"], record["weights"], record["dtype"]) == (10, "raw", "float32")
    assert record["dropped_keys"]["tied to the input embedding"] == ["model.lm_head.weight"]
    assert [check["passed"] for check in record["checks"]] == [True, True, False, True]
    assert "save_witness" in record["checks"][2]["detail"]

    model = AutoModelForCausalLM.from_pretrained(out)
    expected = load_file(llama / "expected.safetensors")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model(expected["ids"]).logits - expected["logits"]).abs().max() < 1e-5
    assert AutoTokenizer.from_pretrained(out).encode("0") == [56]
    assert read_json(out / "generation_config.json")["eos_token_id"] == 2

    earlier = cli("convert", *flags, "--ckpt_epoch", 9, "--dry-run", "--json").json
    assert (earlier["epoch"], earlier["state"]) == (9, "stale")


@pytest.mark.parametrize(
    "layout",
    [
        lambda state: state | {"step": torch.tensor(3)},
        lambda state: {"app": {"model": state, "optim": {"state": {NORM: {"m": state[NORM]}}}}},
        lambda state: {"net": {f"_orig_mod.module.{k}": v for k, v in state.items()}},
        lambda state: {"model": untied(state), "teacher": {NORM: state[NORM] + 1}},
    ],
)
def test_the_model_is_found_wherever_it_is_nested(convert_state, state, out, layout):
    assert "no tokenizer" in convert_state(layout(state)).err
    assert same_tensors(weights(out), untied(state))


def test_two_candidate_models_are_refused(convert_state, state):
    error = convert_state({"student": state, "teacher": state}, status=2).err
    assert "'student', 'teacher'" in error


def test_ema_in_the_optimizers_state(convert_state, state, out):
    assert "no EMA" in convert_state({"model": state}, "--ckpt_use_ema", "true", status=2).err
    averages = {name: tensor / 2 for name, tensor in untied(state).items()}
    moments = {name: {"param_ema": average} for name, average in averages.items()}
    assert convert_state({"model": state, "optim": {"state": moments}}).json["weights"] == "ema"
    assert same_tensors(weights(out), averages)
    moments[NORM] = {"exp_avg": state[NORM]}
    assert NORM in convert_state({"model": state, "optim": {"state": moments}}, status=2).err


def test_a_head_that_is_not_really_tied_is_caught(convert_state, state):
    state["lm_head.weight"] = state["lm_head.weight"] + 1
    check = failed(convert_state({"model": state}, status=1))["tensors"]
    assert check["offenders"] == ["model.lm_head.weight"]


def test_missing_and_unknown_keys_are_named(convert_state, state):
    state["model.extra.weight"] = state.pop(NORM)
    check = failed(convert_state({"model": state}, status=1))["loads"]
    assert check["offenders"] == [NORM, "model.extra.weight"]


def test_the_configs_dtype_and_generation_config_are_kept(cli, llama, tmp_path, out):
    config = read_json(llama / "config" / "config.json") | {"torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--ckpt_path", llama / "run/step-9", "--hf-config", tmp_path, "--out_dir", out]
    cli("convert", *flags, "--verify", "load")
    assert weights(out)[NORM].dtype == torch.bfloat16
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 7}')
    cli("convert", *flags, "--verify", "load")
    assert read_json(out / "generation_config.json") == {"max_new_tokens": 7}


@pytest.fixture
def convert_moe(cli, tmp_path, out):
    """A model whose router transformers keeps in float32, as FSDP2 names and saves it."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 8}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 1}
    model = Glm4MoeForCausalLM(Glm4MoeConfig(**sizes, architectures=["FSDPGlm4MoeForCausalLM"]))
    model.get_buffer(ROUTER_BIAS).copy_(BIAS)
    model.config.save_pretrained(tmp_path / "config")
    (tmp_path / "config/preprocessor_config.json").write_text("{}")
    save_alone({"model": model.state_dict()}, tmp_path / "dcp")
    flags = ["--ckpt_path", tmp_path / "dcp", "--hf-config", tmp_path / "config", "--out_dir", out]
    return lambda: cli("convert", *flags, "--dtype", "bfloat16", "--verify", "load")


def test_a_release_is_what_transformers_would_hold(convert_moe, out):
    assert "rounded" not in convert_moe().err
    assert AutoModelForCausalLM.from_pretrained(out).get_buffer(ROUTER_BIAS).equal(BIAS)
    assert weights(out)[NORM].dtype == torch.bfloat16
    assert read_json(out / "config.json")["architectures"] == ["Glm4MoeForCausalLM"]
    assert (out / "preprocessor_config.json").exists()


def test_rounding_what_transformers_keeps_exact_is_told(convert_moe, monkeypatch):
    monkeypatch.setattr(huggingface, "_KEPT_IN_FLOAT32", re.compile("nothing"))
    assert ROUTER_BIAS in convert_moe().err
