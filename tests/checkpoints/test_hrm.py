import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tensorkiln.checkpoints.hrm.adapter import backpropagated_l_cycles
from tensorkiln.checkpoints.hrm.demo import make_run
from tensorkiln.checkpoints.plan import plan
from tensorkiln.checkpoints.runs.listing import Checkpoint
from tensorkiln.checkpoints.settings import ExportSettings
from tests.checkpoints.runs import (
    FIXTURE,
    LAST,
    edit_settings,
    edit_state,
    read_json,
    same_tensors,
    weights,
)

EXPECTED = load_file(FIXTURE / "expected.safetensors")


def logits_of(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(EXPECTED["input_ids"], token_type_ids=EXPECTED["token_type_ids"]).logits


def answer(folder, question):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode(question)])
    model = AutoModelForCausalLM.from_pretrained(folder)
    generated = model.generate(ids, token_type_ids=torch.ones_like(ids), max_new_tokens=12)
    return tokenizer.decode(generated[0, ids.shape[1] :])


@pytest.mark.parametrize("epoch", [2, 10])
@pytest.mark.parametrize(("kind", "other"), [("ema", "raw"), ("raw", "ema")])
def test_export_and_reference_give_the_trainers_logits(convert, run, out, epoch, kind, other):
    convert("--dtype", "float32", "--ckpt_epoch", epoch, "--ckpt_use_ema", kind == "ema")
    settings = ExportSettings(
        ckpt_path=run,
        out_dir=out,
        tokenizer_path=run / "tokenizer",
        dtype="float32",
        ckpt_use_ema=kind == "ema",
    )
    reference = plan(Checkpoint(run / f"fsdp2_epoch_{epoch}"), settings).export.reference
    prefixes = EXPECTED["token_type_ids"].sum(dim=1).tolist()
    for logits in (logits_of(out), reference(EXPECTED["input_ids"], prefixes)):
        assert (logits - EXPECTED[f"logits.epoch_{epoch}.{kind}"]).abs().max() < 1e-4
        assert (logits - EXPECTED[f"logits.epoch_{epoch}.{other}"]).abs().max() > 1


def test_the_defaults_are_the_highest_epoch_with_ema_in_the_runs_dtype(export):
    record = read_json(export / "conversion.json")
    assert (record["epoch"], record["weights"], record["dtype"]) == (10, "ema", "bfloat16")
    assert {tensor.dtype for tensor in weights(export).values()} == {torch.bfloat16}
    assert (logits_of(export) - EXPECTED["logits.epoch_10.ema"]).abs().max() < 0.25


def test_the_export_reverses_digits(export):
    assert answer(export, "<|im_start|><|object_ref_start|>2026<|im_end|>") == "6202<|box_end|>"


def test_the_configs(export):
    config = read_json(export / "config.json")
    special = {"bos_token_id": 1, "eos_token_id": 3, "pad_token_id": 0}
    assert config.items() >= {"num_hidden_layers": 2, "L_bp_cycles": [0, 3], **special}.items()
    assert read_json(export / "generation_config.json") == special
    tokenizer = AutoTokenizer.from_pretrained(export)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (1, 3)


def test_the_export_passes_parity_as_a_prefix_model(cli, export):
    report = cli("parity", export, "--json").json
    assert report["maximum_logit_error"] <= report["tolerance"] < report["wrong_position_error"]
    assert len(report["cache_at_context_limit"]["layers"]) == 2 * 2 * (3 + 1)
    greedy = read_json(export / "conversion.json")["parity"]["greedy"]
    assert "".join(greedy["tokens"]).endswith("<|im_end|>6202<|box_end|>")


@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        (
            {"attn_type": "causal", "init_type": "fixed_normal", "norm_eps": "1e-2"},
            {"prefix_lm": False, "embedding_scale": 50.0, "rms_norm_eps": 0.01},
        ),
        (
            {"half_layers": False, "n_layers": 2, "init_type": "megatron", "init_std": 0.25}
            | {"rope_theta": 500, "H_cycles": 1, "H_override": {"n_layers": 2, "expansion": 3}},
            {"num_hidden_layers": 2, "embedding_scale": 4.0, "rope_theta": 500},
        ),
    ],
)
def test_other_settings_pass_the_gate(convert, run, out, arch, expected):
    edit_settings(run, arch)
    assert all(check["passed"] for check in convert(verify="full").json["checks"])
    assert read_json(out / "config.json").items() >= expected.items()


def test_later_settings_win(convert, run, out):
    edit_settings(run, {"vocab_size": 9, "max_seq_len": 9}, data={"max_seq_len": 77})
    convert()
    config = read_json(out / "config.json")
    assert (config["vocab_size"], config["max_position_embeddings"]) == (256, 77)


@pytest.mark.parametrize(
    ("arch", "named"),
    [
        ({"name": "baselines.trm@TinyRecursiveModel"}, "TinyRecursiveModel"),
        ({"norm_type": "post"}, "norm_type"),
        ({"pos_emb_type": "none"}, "pos_emb_type"),
        ({"attn_type": "sliding"}, "attn_type"),
        ({"H_override": {"rope_theta": 5}}, "H_override"),
        ({"H_override": {"n_layers": 4}}, "H_override"),
        ({"H_override": {"init_type": "fixed_normal"}}, "H_override"),
        ({"num_kv_heads": 1}, "arch.num_kv_heads"),
        ({"hidden_size": None}, "hidden_size"),
        ({"n_layers": 5}, "n_layers"),
        ({"half_layers": False}, "layers.2.attn.gqkv_proj.weight is missing"),
        ({"n_layers": 2}, "layers.1.attn.gqkv_proj.weight is an unknown key"),
        ({"expansion": 16}, "has shape [512, 32], not [1024, 32]"),
    ],
)
def test_settings_that_cannot_be_converted_are_refused(convert, run, out, arch, named):
    edit_settings(run, arch)
    assert named in convert(status=2).err
    assert not out.parent.exists()


@pytest.mark.parametrize("text", ["", "arch: [", "arch: 3", "a: !!python/name:os.getcwd", None])
def test_a_broken_settings_file_is_named(convert, run, text):
    path = run / "all_config.yaml"
    path.unlink() if text is None else path.write_text(text)
    assert str(path) in convert(status=2).err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_saved_on_windows(convert, run, out, export, encoding):
    for path in run.glob("*.yaml"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    convert()
    assert read_json(out / "config.json") == read_json(export / "config.json")


def test_a_run_without_ema(convert, run, out):
    def drop_averages(state):
        for moments in state["optim"]["state"].values():
            del moments["param_ema"]

    edit_state(run, drop_averages)
    assert "param_ema is missing" in convert(status=2).err
    edit_settings(run, ema=None)
    assert "trained without EMA" in convert("--ckpt_use_ema", "true", status=2).err
    outcome = convert("--dtype", "float32")
    assert "raw weights" in outcome.err
    assert outcome.json["weights"] == "raw"
    assert (logits_of(out) - EXPECTED["logits.epoch_10.raw"]).abs().max() < 1e-4


@pytest.mark.parametrize(
    "flag", ["--ckpt_use_ema=flase", "--ckpt_use_ema=", "--dtype=int8", "--max-shard-size=big"]
)
def test_unknown_spellings_are_refused(convert, flag):
    assert flag.partition("=")[0].replace("_", "-") in convert(flag, status=2).err


def test_wrapper_names_are_stripped_and_known_extras_dropped(convert, run, out, export):
    def wrapped(name):
        return "module._orig_mod." + name.replace(".attn.", "._checkpoint_wrapped_module.attn.")

    def wrap(state):
        state["model"]["model.zH_init"] = torch.zeros(32)
        state["model"]["model.L_level.core.rotary_emb.cos_cached"] = torch.zeros(4)
        state["model"] = {wrapped(k): v for k, v in state["model"].items()}
        state["optim"]["state"] = {wrapped(k): v for k, v in state["optim"]["state"].items()}

    edit_state(run, wrap)
    outcome = convert()
    assert len(outcome.json["dropped_keys"]["not in hrm_text"]) == 2
    assert "zH_init" in outcome.err
    assert same_tensors(weights(out), weights(export))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("lm_head.bias", "model.lm_head.bias is an unknown key"),
        ("module.lm_head.weight", "one name"),
    ],
)
def test_an_extra_key_is_refused(convert, run, key, message):
    edit_state(run, lambda state: state["model"].update({key: torch.zeros(256)}))
    assert message in convert(status=2).err


def test_a_tokenizer_that_is_gone_is_not_guessed(cli, run, out):
    error = cli("convert", "--ckpt_path", run, "--out_dir", out, status=2).err
    assert f"--tokenizer-path, perhaps {run / 'tokenizer'}" in error


def test_wrong_tokenizers_are_refused(convert, run):
    path = run / "tokenizer" / "tokenizer.json"
    text = path.read_text()
    path.write_text(text.replace("<|box_end|>", "<|other|>"))
    assert "lacks the run's special tokens '<|box_end|>'" in convert(status=2).err
    larger = json.loads(text)
    larger["model"]["vocab"]["extra"] = 256
    path.write_text(json.dumps(larger))
    assert "past the model's vocabulary of 256" in convert(status=2).err
    path.write_text(text[:100])
    assert "not a usable tokenizer" in convert(status=2).err
    path.unlink()
    assert "no tokenizer.json" in convert(status=2).err


def test_the_tokenizer_keeps_its_pad_and_gets_the_runs_bos_and_eos(convert, run, out):
    old = {"bos_token": "<|quad_start|>", "eos_token": "<|endoftext|>", "add_bos_token": True}
    (run / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(old))
    pad = {"pad_token": {"content": "<|quad_end|>"}}
    (run / "tokenizer" / "special_tokens_map.json").write_text(json.dumps(pad))
    convert()
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id) == (1, 3, 7)
    assert tokenizer.encode("0") == [56]
    assert read_json(out / "config.json")["pad_token_id"] == 7


def test_choosing_the_epoch(cli, convert, run, out):
    shutil.copytree(run / LAST, run / "fsdp2_epoch_11", ignore=shutil.ignore_patterns(".metadata"))
    outcome = convert("--dry-run")
    assert outcome.json["epoch"] == 10
    assert "Passing over" in outcome.err
    assert "still being saved" in convert("--ckpt_epoch", 11, status=2).err
    assert "from 2, 10, 11" in convert("--ckpt_epoch", 3, status=2).err
    flags = ["--out_dir", out, "--tokenizer_path", run / "tokenizer" / "tokenizer.json"]
    one = cli("convert", "--ckpt_path", run / "fsdp2_epoch_2", *flags, "--dry-run")
    assert "Would convert" in one.out
    assert "fsdp2_epoch_2" in one.out
    assert "no such folder" in cli("convert", "--ckpt_path", run / "x", *flags, status=2).err
    assert str(run / LAST) in cli("convert", "--ckpt_path", run.parent, *flags, status=2).err
    assert "known trainer" in cli("convert", "--ckpt_path", run / "tokenizer", *flags, status=2).err
    assert not out.parent.exists()


@given(st.integers(1, 6), st.integers(1, 6), st.integers(1, 50))
def test_backpropagated_cycles_are_the_last_ones(h_cycles, l_cycles, steps):
    for_l = steps - min(h_cycles, steps - 1)
    with_gradient = [k >= h_cycles * l_cycles - for_l for k in range(h_cycles * l_cycles)]
    expected = [sum(with_gradient[i * l_cycles : (i + 1) * l_cycles]) for i in range(h_cycles)]
    assert backpropagated_l_cycles(h_cycles, l_cycles, steps) == expected


def test_the_demo_run_learns_and_converts(cli, tmp_path, out):
    make_run(tmp_path / "demo")
    record = cli("convert", "--ckpt_path", tmp_path / "demo", "--out_dir", out, "--json").json
    assert record["epoch"] == 2
    assert answer(out, "<question><direct>2026</question>") == "6202</answer>"


def test_no_other_config_is_taken_for_it(convert, export):
    assert "Leave out --hf-config" in convert("--hf-config", export, status=2).err
