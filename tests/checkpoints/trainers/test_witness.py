import os
from pathlib import Path

import pytest
import torch
import transformers
from diffusers import FluxTransformer2DModel
from safetensors.torch import load_file, save_file

from tensorkiln import KilnError, save_witness
from tensorkiln.checkpoints.gate.lazy import LazyTensor
from tensorkiln.checkpoints.gate.lockstep import share_products, together
from tensorkiln.checkpoints.gate.models import fill, written
from tensorkiln.checkpoints.hrm.demo import save_alone
from tensorkiln.checkpoints.witness import read_witness
from tests.checkpoints.runs import failed, same_tensors, weights
from tests.checkpoints.test_preflight import LFS_POINTER
from tests.checkpoints.trainers.helpers import IDS, edit_json, logits_check
from tests.training.pipelines import make_denoiser

STEP = Path("run/step-1")
SIZES = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


def train(kind="llama", head="AutoModelForCausalLM", **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | more)
    model = getattr(transformers, head).from_config(config)
    model.save_pretrained("config")
    save_alone({"model": model.state_dict()}, STEP)
    return model


@pytest.mark.parametrize(
    ("kind", "head", "more"),
    [
        ("mixtral", "AutoModelForCausalLM", {"num_local_experts": 3}),
        ("qwen3_moe", "AutoModelForCausalLM", EXPERTS),
        ("gpt_neox", "AutoModelForCausalLM", {}),
        ("gemma3_text", "AutoModelForCausalLM", {"head_dim": 8}),
        ("lfm2", "AutoModelForCausalLM", {"layer_types": ["conv", "full_attention"]}),
        ("bert", "AutoModelForSequenceClassification", {}),
    ],
)
def test_any_model_passes_under_the_names_that_it_saves(release, kind, head, more):
    save_witness(STEP, train(kind, head, **more), input_ids=IDS)
    assert logits_check(release("--max-shard-size=9kB"))["passed"]
    assert same_tensors(weights(Path("out")), load_file("config/model.safetensors"))
    assert not release("--max-shard-size=9kB", "--recheck").json["converted"]
    model, _ = fill(Path("out"), written(Path("out")), "float32")
    assert all(isinstance(one, LazyTensor) for one in model.parameters())


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "fault",
    [{"rope_parameters": {"rope_type": "default", "rope_theta": 10.0}}, {"hidden_act": "tanh"}],
)
def test_a_wrong_config_is_caught(release, fault, precision):
    model = train()
    with torch.autocast("cpu", getattr(torch, precision), enabled=precision != "float32"):
        save_witness(STEP, lambda **inputs: model(**inputs).logits.float(), input_ids=IDS)
    check = logits_check(release("--dtype=bfloat16"))
    assert check["passed"]
    assert f"it ran in {precision}" in check["detail"]
    edit_json("config/config.json", **fault)
    assert set(failed(release("--dtype=bfloat16", status=1))) == {"logits"}


def test_without_one_it_says_so_and_one_that_comes_later_is_used(release):
    model = train()
    outcome = release()
    assert "Logits were not compared" in outcome.err
    assert "save_witness" in Path("out/conversion.json").read_text()
    save_witness(STEP, model, input_ids=IDS)
    assert logits_check(release())["passed"]


def test_an_ema_is_held_by_the_raw_weights(release):
    model = train()
    ema = {name: one * 0.9 for name, one in model.state_dict().items()}
    save_alone({"model": model.state_dict(), "ema": ema}, Path("run/step-2"))
    save_witness("run/step-2", model, input_ids=IDS)
    assert "in the EMA's place" in logits_check(release("--ckpt-use-ema=true"))["detail"]
    assert same_tensors(weights(Path("out")), ema)
    edit_json("config/config.json", hidden_act="tanh")
    assert set(failed(release("--ckpt-use-ema=true", status=1))) == {"logits"}


def test_only_padding_may_differ(release):
    model, mask = train(), torch.ones_like(IDS)
    mask[0, 8:] = 0
    logits = model(IDS, attention_mask=mask).logits.detach()
    for position, status in [(8, 0), (7, 1)]:
        logits[0, position] += 1
        save_witness(STEP, lambda **_: logits, input_ids=IDS, attention_mask=mask)
        assert logits_check(release(status=status))["passed"] == (status == 0)


def test_it_leaves_training_as_it_was(release):
    model = train(attention_dropout=0.5).train()
    model.lm_head.eval()
    random = torch.get_rng_state()
    save_witness(STEP, model, input_ids=IDS, use_cache=False)
    assert torch.equal(random, torch.get_rng_state())
    assert (model.training, model.model.training, model.lm_head.training) == (True, True, False)
    witness = read_witness(STEP / "witness.safetensors")
    assert witness.inputs["use_cache"] is False
    assert torch.equal(witness.output, model.eval()(IDS).logits)


def test_one_that_cannot_serve_is_named(release):
    model = train()
    with pytest.raises(KilnError, match="tensors and plain values"):
        save_witness(STEP, model, input_ids=[IDS])
    save_witness(STEP, lambda tokens: model(tokens), tokens=IDS)
    assert "fails on the witness's inputs" in failed(release(status=1))["logits"]["detail"]
    save_witness(STEP, lambda **_: torch.zeros(2, 12, 31), input_ids=IDS)
    assert "is constant" in failed(release(status=1))["logits"]["detail"]
    file = STEP / "witness.safetensors"
    for spoil, said in [
        (lambda: os.truncate(file, 200), "witness.safetensors is damaged"),
        (lambda: save_file({"output": IDS}, file), "save_witness did not write it"),
        (lambda: file.write_text(LFS_POINTER), "it is a Git LFS pointer"),
    ]:
        spoil()
        assert said in release("--dry-run", status=2).err


def test_a_diffusers_transformer(release):
    model = make_denoiser("flux")
    model.save_pretrained("config/transformer")
    Path("config/model_index.json").write_text("{}")
    save_alone({"model": model.state_dict()}, STEP)
    inputs = {
        "hidden_states": torch.randn(1, 4, model.config.in_channels),
        "encoder_hidden_states": torch.randn(1, 3, model.config.joint_attention_dim),
        "pooled_projections": torch.randn(1, model.config.pooled_projection_dim),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.ones(1) if model.config.guidance_embeds else None,
        "img_ids": torch.randn(4, 3) * 9,
        "txt_ids": torch.zeros(3, 3),
    }
    save_witness(STEP, model, **inputs)
    assert logits_check(release("--max-shard-size=9kB"))["passed"]
    assert same_tensors(
        FluxTransformer2DModel.from_pretrained("out").state_dict(), model.state_dict()
    )
    axes = model.config.axes_dims_rope
    edit_json("config/transformer/config.json", axes_dims_rope=[axes[0] + axes[1], 0, axes[2]])
    assert set(failed(release(status=1))) == {"logits"}


def test_passes_in_lockstep_read_each_weight_once(release):
    live = train().eval()
    model, _ = fill(Path("config"), written(Path("config")), "float32")
    share_products(model)
    reads, read = [], model.lm_head.weight.read
    model.lm_head.weight.read = lambda: reads.append(1) or read()

    def logits(length):
        return lambda: model(IDS[:, :length]).logits

    with torch.no_grad():
        short, [middle, long] = together([logits(2), lambda: together([logits(5), logits(12)])])
        for found in (short, middle, long):
            torch.testing.assert_close(found, live(IDS).logits[:, : found.shape[1]])
    assert reads == [1]
