"""The GPU path. What can be shown without a GPU is shown without one."""

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from tensorkiln import Cache
from tensorkiln.text import budget, encoder
from tensorkiln.text.model import load_model
from tensorkiln.text.passes import Passes
from tensorkiln.text.recipe import Recipe
from tests.text.test_paths import FASTEST
from tests.tiny import PROMPTS, assert_holds, make_model

CUDA = torch.device("cuda", 0)
RECIPE = Recipe("none", 100, "tail", "bfloat16")
QWEN_9B = transformers.Qwen3_5TextConfig(
    hidden_size=4096, num_hidden_layers=32, num_key_value_heads=4, linear_num_value_heads=32
)


@pytest.mark.parametrize(("free", "tokens"), [(60e9, 16_384), (2e9, 1220), (0, 1)])
def test_the_budget_follows_free_memory(monkeypatch, free, tokens):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(free), int(80e9)))
    assert budget.default_budget(QWEN_9B, CUDA, torch.bfloat16) == tokens


def test_the_budget_counts_each_rows_recurrent_state():
    assert budget.prefix_cost(QWEN_9B, 0, torch.bfloat16) == 0
    assert budget.prefix_cost(QWEN_9B, 3, torch.bfloat16) == 31  # 50 MB, at 1.6 MB a token


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return load_model(folder, config, RECIPE, CUDA, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FASTEST)
def test_each_family_on_its_fastest_path(embed, tiny_model, tmp_path, family):
    run = embed(PROMPTS, "--device", "cuda", model=tiny_model(family))
    assert run.json["encoder"]["path"] == FASTEST[family], run.err
    assert_holds(Cache(tmp_path / "cache"), tiny_model(family), PROMPTS, limit=0.01)


@pytest.mark.gpu
def test_weights_go_straight_to_the_device(tiny_model, monkeypatch):
    pytest.importorskip("accelerate")
    folder = tiny_model()
    monkeypatch.setattr(transformers.PreTrainedModel, "to", lambda self, *_, **__: self)
    assert {weight.device for weight in load(folder).parameters()} == {CUDA}


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["tree", "prefix", "padded"])
def test_attention_is_fused_and_results_arrive_in_pinned_memory(tmp_path, path):
    passes = Passes(load(make_model(tmp_path, head_dim=64)), RECIPE, causal=True)
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    with sdpa_kernel(fused):
        [states] = passes.run(path, {0: [1, 2, 3, 4, 5], 1: [1, 2, 6, 7]}, 100)
    torch.cuda.synchronize()
    assert [(len(states[n]), states[n].is_pinned()) for n in (0, 1)] == [(5, True), (4, True)]


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "warned"), [("qwen3_5", True), ("llama", False)])
def test_missing_linear_attention_kernels_get_a_warning(
    embed, tiny_model, monkeypatch, family, warned
):
    monkeypatch.setattr(encoder, "uses_fla", lambda _: False)
    run = embed(PROMPTS, "--device", "cuda", model=tiny_model(family))
    assert ("flash-linear-attention" in run.err) == warned
