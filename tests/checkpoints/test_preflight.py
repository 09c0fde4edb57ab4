"""A dry run refuses what the real one does, and whatever is not used is named."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

from tensorkiln.checkpoints import build
from tests.checkpoints.runs import failed, read_json, same_tensors, tiny_llama, weights

OUT, CONFIG = Path("out"), Path("config/config.json")
NORM = "model.norm.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def edit_config(**changes):
    CONFIG.write_text(json.dumps(read_json(CONFIG) | changes))


@pytest.fixture
def refused(convert_llama, monkeypatch, tmp_path):
    """The message, which both runs must share. Neither may write a tensor or leave a file."""
    monkeypatch.delattr(build, "build")

    def call(status=1, **options):
        before = set(tmp_path.rglob("*"))
        dry = convert_llama("--dry-run", status=status, **options).json["error"]
        assert convert_llama(status=status, **options).json["error"] == dry
        assert set(tmp_path.rglob("*")) == before
        return dry

    return call


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda state: {f"base_model.model.{k}": v for k, v in state.items()}, "a peft adapter"),
        (lambda state: {f"policy.{k}": v for k, v in state.items()}, "the prefix 'policy.'"),
        (
            lambda state: state | {"layers.0.moe.router.gate.weight": state[NORM]},
            "torchtitan's names",
        ),
        (lambda state: state | {"lm_head.weight_scale_inv": state[NORM]}, "are quantised"),
        (lambda state: state | {"v_head.weight": state[NORM]}, "unexpected ('v_head.weight')"),
        (lambda state: state | {NORM: torch.ones(5)}, f"{NORM} is [5], not [4]"),
    ],
)
def test_keys_that_do_not_fit(save, refused, change, said):
    save(layout=lambda state: {"model": change(state)})
    assert said in refused()


@pytest.mark.parametrize(
    ("changes", "status", "said"),
    [
        ({"model_type": "unheard_of"}, 1, "unheard_of"),
        ({"quantization_config": {"quant_method": "fp8"}}, 1, "quantization_config"),
        ({"architectures": [7]}, 2, "architectures.0"),
        ({"vocab_size": "many"}, 2, "vocab_size"),
    ],
)
def test_a_config_that_cannot_serve(save, refused, changes, status, said):
    save()
    edit_config(**changes)
    assert said in refused(status)


def test_a_model_that_is_no_decoder(save, convert_llama):
    edit_config(architectures=["LlamaModel"])
    save(layout=lambda _: {"model": tiny_llama().model.state_dict()})
    assert "LlamaModel does not decode with a cache" in convert_llama(verify="full").err


def test_too_little_space(save, refused, monkeypatch):
    save()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    assert "only 10 B is free" in refused()


@pytest.mark.parametrize(
    "name",
    ["run/step-1/.metadata", "run/step-1/__0_0.distcp", str(CONFIG), "config/tokenizer.json"],
)
def test_a_file_is_called_what_it_is(save, refused, name):
    save()
    Path(name).write_text(LFS_POINTER)
    assert f"{name} is not usable: it is a Git LFS pointer. Fetch it" in refused(2)


def test_a_link_to_nothing_is_not_an_absent_file(save, refused):
    save()
    Path("config/generation_config.json").symlink_to("../blobs/0a")
    assert "generation_config.json is a link to ../blobs/0a" in refused(2)


def test_an_output_below_a_file(save, cli):
    save()
    flags = ["--ckpt-path", "run", "--hf-config", "config", "--out", CONFIG / "out"]
    assert "config.json is a file" in cli("convert", *flags, "--dry-run", status=2).err


def test_what_only_the_gate_can_find_leaves_no_litter_and_is_remembered(save, cli, convert_llama):
    save("run/step-2", lambda state: {"model": state | {NORM: torch.full([4], math.nan)}})
    flags = ["--ckpt-path", "run", "--hf-config", "config", "--out", "new/deep/out"]
    assert set(failed(cli("convert", *flags, "--json", status=1))) == {"tensors"}
    assert not Path("new").exists()

    save("run/step-1")
    convert_llama("--ckpt-epoch", 1)
    convert_llama(status=1)
    assert "is not finite" in convert_llama("--dry-run", status=1).err


def test_an_older_layout_that_transformers_translates_is_not_refused(save, convert_llama):
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained("config")
    on_disk = load_file("config/model.safetensors")
    assert on_disk.keys() != model.state_dict().keys()
    save(layout=lambda _: {"model": on_disk})
    assert "does not use" not in convert_llama().err
    assert same_tensors(weights(OUT), on_disk)


def save_tokenizer(added, template=None, **special):
    """It fills the model's vocabulary before anything is added."""
    core = Tokenizer(models.WordLevel({str(number): number for number in range(8)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    tokenizer.add_tokens(added)
    tokenizer.add_special_tokens(special)
    tokenizer.chat_template = template
    tokenizer.save_pretrained("config")


@pytest.mark.parametrize(
    "options",
    [
        {"added": [], "eos_token": "<|new|>"},
        {"added": ["<|new|>"], "template": "<|new|>{{ messages[0].content }}"},
    ],
)
def test_a_token_that_every_chat_needs_must_have_an_embedding(save, refused, options):
    save()
    save_tokenizer(**options)
    assert "needs '<|new|>', which the tokenizer puts past the model's vocabulary" in refused()


def test_any_other_token_past_the_vocabulary_is_named(save, convert_llama):
    save()
    save_tokenizer([])
    assert "vocabulary" not in convert_llama().err
    save_tokenizer(["<image>"], "{{ messages[0].content }}", pad_token="[PAD]")
    assert "puts '<image>', '[PAD]' past the model's vocabulary" in convert_llama().err


@pytest.mark.parametrize(
    "nest",
    [
        lambda ema: {"ema": ema},
        lambda ema: {"ema": {"model": ema}},
        lambda ema: {
            "model_ema": {f"module.{k}": v for k, v in ema.items()} | {"n_averaged": torch.ones(())}
        },
    ],
)
def test_an_ema_beside_the_model(save, convert_llama, nest):
    ema = tiny_llama().state_dict()
    raw = save(layout=lambda state: {"model": state} | nest(ema))
    assert "--ckpt-use-ema true takes" in convert_llama().err
    assert same_tensors(weights(OUT), raw)
    outcome = convert_llama("--ckpt-use-ema", "true")
    assert outcome.json["weights"] == "ema"
    assert "under 'model' are not used" in outcome.err
    assert same_tensors(weights(OUT), ema)


def test_an_ema_without_names_is_refused_by_name(save, convert_llama):
    save(layout=lambda state: {"model": state, "ema": {"shadow_params": [*state.values()]}})
    assert "'ema.shadow_params'" in convert_llama("--ckpt-use-ema", "true", status=2).err
    assert "under 'ema' are not used" in convert_llama().err


def test_what_is_not_used_is_named_on_every_run(save, convert_llama):
    extra = {"value_head": torch.ones(4), "step": torch.ones(()), "rng": torch.get_rng_state()}
    passed_over = "model.layers.0.self_attn.rotary_emb.inv_freq"  # transformers says nothing of it
    save(layout=lambda state: {"model": state | {passed_over: torch.ones(1)}} | extra)
    Path("config/modeling_mine.py").touch()
    for flags in (["--dry-run"], [], [], ["--dry-run"]):
        said = convert_llama(*flags).err
        assert "The weights under 'value_head' are not used" in said
        assert f"LlamaForCausalLM does not use '{passed_over}'" in said
        assert "does not take 'modeling_mine.py' from --hf-config" in said


def test_the_gates_warnings_reach_the_terminal(save, convert_llama):
    save()
    for converted in (True, False):
        outcome = convert_llama(verify="full")
        assert outcome.json["converted"] is converted
        assert outcome.err.count("warning: logits: not run") == 1
        assert "warning: wrong_layer_cache: cannot apply" in outcome.err
