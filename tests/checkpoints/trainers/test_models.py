"""Models whose library does more on loading than read the weights."""

from pathlib import Path

import torch
import transformers

from tensorkiln.checkpoints.hrm.demo import save_alone
from tests.checkpoints.trainers.helpers import IDS
from tests.training.pipelines import make_denoiser

STEP = Path("run/checkpoint-5/pytorch_model_fsdp_0")


def test_generation_settings_in_the_config_still_count(release):
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = transformers.BartConfig(vocab_size=31, d_model=8, init_std=0.5, **both)
    config.architectures = ["BartForConditionalGeneration"]
    live = transformers.BartForConditionalGeneration(config).eval()
    config.save_pretrained("config")
    save_alone({"model": live.state_dict()}, STEP)
    release()
    loaded = type(live).from_pretrained("out")
    assert loaded.generate(IDS, max_new_tokens=6).equal(live.generate(IDS, max_new_tokens=6))


def test_rounding_what_diffusers_keeps_in_float32_is_named(release):
    (live := make_denoiser("wan")).save_config("config")
    save_alone({"model": live.state_dict()}, STEP)
    assert "keeps" not in release("--dtype=float32").err
    assert "keeps 'scale_shift_table'" in release("--dtype=bfloat16").err
