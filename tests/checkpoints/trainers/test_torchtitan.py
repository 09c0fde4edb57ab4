from pathlib import Path

import pytest

from tensorkiln.checkpoints.hrm.demo import save_alone
from tensorkiln.checkpoints.mapping import torchtitan
from tensorkiln.core.files.atomic import remove
from tests.checkpoints.runs import failed, load_with_torch
from tests.checkpoints.trainers.helpers import (
    add_witness,
    edit_json,
    error_of_release,
    logits_check,
)

STEP = Path("run/checkpoint/step-2")
FAULTS = {
    "no permutation": (torchtitan._PERMUTED, {"llama": ()}),
    "swapped norms": (
        torchtitan._LAYER_NAMES,
        {"attention_norm": "post_attention_layernorm", "ffn_norm": "input_layernorm"},
    ),
}


def resave(change):
    state = change(load_with_torch(STEP))
    remove(STEP)
    save_alone(state, STEP)


def unfused(state):
    """As versions before the fusion saved it."""
    for name in list(state):
        if ".wqkv." in name:
            groups = state.pop(name).view(2, 4, -1, 16)
            for part, rows in zip("qkv", groups.split([2, 1, 1], dim=1), strict=True):
                state[name.replace("qkv_linear.wqkv", f"w{part}")] = rows.reshape(-1, 16)
        elif ".w13." in name:
            state[name.replace("w13", "w1")], state[name.replace("w13", "w3")] = state.pop(name)
    state["output.weight"] = state.pop("lm_head.weight")
    return state | {"freqs_cis": state["norm.weight"].cfloat()}


@pytest.mark.parametrize("change", [dict, unfused])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_it_passes_against_our_forward_pass(saved_by, release, family, change):
    saved_by(f"torchtitan-{family}")
    resave(change)
    assert all(check["passed"] for check in release().json["checks"])
    assert error_of_release() < 1e-5


@pytest.mark.parametrize("oracle", ["reference", "witness"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_table_is_caught(saved_by, release, monkeypatch, fault, oracle):
    saved_by("torchtitan-llama")
    if oracle == "witness":
        add_witness(STEP)
        monkeypatch.setattr(torchtitan, "reference", lambda *_: None)
    table, changes = FAULTS[fault]
    for key, value in changes.items():
        monkeypatch.setitem(table, key, value)
    assert f"off the {oracle}" in failed(release(status=1))["logits"]["detail"]


def test_a_wrong_config_needs_the_witness(saved_by, release):
    saved_by("torchtitan-llama")
    edit_json("config/config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    assert "only a witness can confirm" in logits_check(release())["detail"]
    add_witness(STEP)
    assert set(failed(release(status=1))) == {"logits"}


@pytest.mark.parametrize(
    ("changes", "said"),
    [({"num_key_value_heads": 4}, "does not fit the heads"), ({"model_type": "gemma"}, "Qwen3")],
)
def test_a_config_that_does_not_fit(saved_by, release, changes, said):
    saved_by("torchtitan-llama")
    edit_json("config/config.json", **changes)
    assert said in release(status=2).err


@pytest.mark.parametrize("shape", [(-1, 2, 16), (-1, 16)])
def test_an_interleaved_gate_is_not_taken_for_two_halves(saved_by, release, shape):
    name = "layers.0.feed_forward.w13.weight"
    saved_by("torchtitan-llama")
    resave(lambda state: state | {name: state[name].transpose(0, 1).reshape(shape)})
    assert "which rows are the gate's" in release(status=2).err


def test_its_ema(saved_by, release):
    def with_ema(state):
        weights = {name: one for name, one in state.items() if name.endswith(".weight")}
        ema = {f"state.{name}.ema_params.decay_0": one for name, one in weights.items()}
        return {name: one + 1 for name, one in weights.items()} | {"ema": ema}

    saved_by("torchtitan-llama")
    resave(with_ema)
    release("--verify=load", "--ckpt-use-ema=true")
    assert error_of_release() < 1e-5


def test_its_lora(saved_by, release):
    def with_lora(state):
        name = "layers.1.attention.qkv_linear.wqkv"
        down, up = state[f"{name}.weight"][:2].clone(), state[f"{name}.weight"][:, :2].clone()
        state[f"{name}.weight"] -= 3 * up @ down
        return state | {f"{name}.lora_a.weight": down, f"{name}.lora_b.weight": up}

    saved_by("torchtitan-llama")
    resave(with_lora)
    (STEP / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 6}')
    release("--verify=load")
    assert error_of_release() < 1e-5
