"""The oracle is the unmerged model in peft."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from tensorkiln import save_witness
from tensorkiln.checkpoints.hrm.demo import save_alone
from tensorkiln.checkpoints.mapping import lora_config
from tests.checkpoints.runs import failed, tiny_llama, weights
from tests.checkpoints.trainers.helpers import IDS, edit_json, error_of_release, logits_check

STEP = Path("run/checkpoint-5")
ADAPTER = STEP / "adapter_config.json"
VARIANTS = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "patterns": {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"0\.self_attn\.q_proj": 9}},
    "dora": {"use_dora": True},
    "copies": {"modules_to_save": ["lm_head", "norm"], "bias": "all"},
    "embedding": {"target_modules": ["embed_tokens", "up_proj"]},
    "gpt2": {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
    "gpt2 and its head": {"target_modules": ["c_proj", "lm_head"], "fan_in_fan_out": True},
    "head": {"target_modules": ["lm_head"]},
    "tying": {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    "mica": {"init_lora_weights": "mica"},
    "nora": {"init_lora_weights": "nora"},
}


def base_model(variant):
    if variant.startswith("gpt2"):
        sizes = {"vocab_size": 31, "n_embd": 8, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    sizes = {"vocab_size": 31, "hidden_size": 8, "num_hidden_layers": 2}
    return tiny_llama(**sizes, tie_word_embeddings=True, attention_bias=True)


@torch.no_grad()
def train(variant="plain", whole=False, base=None, **changes):
    """Saves the base in `config`, and the run as `Trainer` does or whole as FSDP does."""
    torch.manual_seed(0)
    base = base or base_model(variant)
    base.save_pretrained("config")
    options = {"r": 2, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj", "up_proj"]}
    model = get_peft_model(base, LoraConfig(**options | VARIANTS[variant] | changes)).eval()
    for parameter in model.parameters():
        parameter += parameter.requires_grad * 0.3 * torch.randn_like(parameter)
    if whole:
        save_alone({"model": model.state_dict()}, STEP / "pytorch_model_fsdp_0")
        model.peft_config["default"].save_pretrained(STEP)
    else:
        model.save_pretrained(STEP)
    return model


@torch.no_grad()
def assert_same(model, live):
    torch.testing.assert_close(model.eval()(IDS).logits, live(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_merged_or_kept_it_is_the_live_model(release, variant, whole):
    live = train(variant, whole)
    assert logits_check(release("--lora=keep"))["passed"]
    base = AutoModelForCausalLM.from_pretrained("config")
    assert_same(PeftModel.from_pretrained(base, "out"), live)
    release("--verify=load")
    assert not Path("out/adapter_config.json").exists()
    assert_same(AutoModelForCausalLM.from_pretrained("out"), live)


def test_a_base_whose_saved_names_are_not_those_in_memory(release):
    text, tower = base_model("plain").config, {"hidden_size": 8, "intermediate_size": 8}
    tower |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**tower), text_config=text
    )
    base = transformers.LlavaForConditionalGeneration(config)
    live = train(base=base, target_modules=r".*language_model.*q_proj")
    assert logits_check(release())["passed"]
    assert weights(Path("out")).keys() == weights(Path("config")).keys()
    assert_same(type(base).from_pretrained("out"), live)


def test_a_head_that_is_tied_by_its_classs_default(release):
    live = train("gpt2", target_modules=["wte"])
    config = json.loads(Path("config/config.json").read_text())
    del config["tie_word_embeddings"]
    Path("config/config.json").write_text(json.dumps(config))
    release()
    assert_same(AutoModelForCausalLM.from_pretrained("out"), live)


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "bloom"])
def test_a_kept_adapter_has_the_added_tokens(release, kind):
    def enlarged():
        model = AutoModelForCausalLM.from_pretrained("base")
        model.resize_token_embeddings(35)
        return model

    sizes = {"vocab_size": 31, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=8)
    AutoModelForCausalLM.from_config(config).save_pretrained("base")
    with torch.no_grad():
        (base := enlarged()).get_input_embeddings().weight[31:].normal_()
        base.get_output_embeddings().weight[31:].normal_()
    live = train(whole=True, base=base, target_modules=["q_proj", "query_key_value"])
    assert "leaves out the checkpoint's base weights" in release("--lora=keep").err
    kept = PeftModel.from_pretrained(enlarged(), "out")
    assert_same(kept, live)
    assert kept.get_input_embeddings().weight.equal(live.get_input_embeddings().weight)


def test_a_run_of_the_real_trainer_needs_no_flag(release):
    base_model("plain").save_pretrained("base")
    config = LoraConfig(r=2, lora_alpha=5, target_modules=["q_proj"], task_type="CAUSAL_LM")
    live = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config)
    options = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.1, "use_cpu": True}
    arguments = transformers.TrainingArguments("run", report_to=[], **options)
    rows = [{"input_ids": row, "labels": row} for row in IDS]
    trainer = transformers.Trainer(live, arguments, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    outcome = release()
    assert (outcome.json["epoch"], logits_check(outcome)["passed"]) == (2, True)
    assert "Passing over run/adapter_model.safetensors" in outcome.err
    assert_same(AutoModelForCausalLM.from_pretrained("out"), live.eval())


def test_a_wrong_scale_in_our_merge_is_caught_by_peft(release, monkeypatch):
    train()
    monkeypatch.setattr(lora_config.LoraConfig, "scale_of", lambda *_: 2.4)
    assert "off the unmerged model" in failed(release(status=1))["logits"]["detail"]


def test_a_wrong_alpha_in_the_file_is_caught_by_the_witness(release):
    save_witness(STEP, train(), input_ids=IDS)
    assert logits_check(release())["passed"]
    edit_json(ADAPTER, lora_alpha=4)
    assert release("--dry-run").json["state"] == "stale"
    assert "off the witness" in failed(release(status=1))["logits"]["detail"]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"lora_alpha": None}, "lora_alpha"),
        ({"lora_alpha": True}, "lora_alpha"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"r": 4}, "the rank 4, and the checkpoint has 2"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"layer_replication": [[0, 2]]}, "'layer_replication', which is not merged"),
        ({"velora_config": {"num_groups": 2}}, "'velora_config', which is not merged"),
        ({"init_lora_weights": "pissa"}, "pissa changes the base weights"),
    ],
)
def test_a_config_that_cannot_be_followed(release, changes, said):
    train()
    edit_json(ADAPTER, **changes)
    assert said in release(status=2).err


def test_what_is_missing_is_never_guessed(release):
    train()
    Path("config/model.safetensors").unlink()
    assert "has only a LoRA adapter" in release(status=2).err
    ADAPTER.write_text('{"r": 2}')
    assert "lora_alpha" in release(status=2).err
    ADAPTER.unlink()
    assert "its alpha is not in the tensors" in release(status=2).err


def test_a_second_adapter_is_refused(release):
    model = train()
    model.add_adapter("other", LoraConfig(r=2, target_modules=["q_proj"]))
    save_alone({"model": model.state_dict()}, STEP / "pytorch_model_fsdp_0")
    assert "has the adapters 'default', 'other'" in release(status=2).err


def test_an_adapter_that_changed_its_base_is_not_kept(release):
    train(whole=True)
    edit_json(ADAPTER, init_lora_weights="pissa")
    assert "fits no other copy of the model" in release("--lora=keep", status=2).err


def test_another_base_makes_it_stale(release):
    train()
    release("--verify=load")
    shutil.rmtree("config")
    base_model("plain").save_pretrained("config")
    assert release("--verify=load", "--dry-run").json["state"] == "stale"


def test_verls_own_record_of_alpha_serves_peft_too(saved_by, release):
    saved_by("verl-lora")
    assert logits_check(release("--lora=keep"))["passed"]


def test_older_verl_keeps_alpha_in_a_subfolder(saved_by, release):
    saved_by("verl-lora")
    actor = Path("run/global_step_2/actor")
    os.renames(actor / "lora_train_meta.json", actor / "lora_adapter/adapter_config.json")
    release("--verify=load")
    assert error_of_release() < 1e-5


def test_the_flag_is_not_passed_over(saved_by, release):
    saved_by("verl")
    assert "has no LoRA" in release("--lora=keep", status=2).err
