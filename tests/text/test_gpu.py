"""The GPU path. What can be shown without a GPU is shown without one."""

import sys
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import transformers

from tensorkiln import Cache
from tensorkiln.core.hub import find_model
from tensorkiln.text.forward import attention, budget, delta_rule, passes
from tensorkiln.text.forward.batching import packs
from tensorkiln.text.model import load_model, plain_pass
from tensorkiln.text.model_files import find_model_files
from tensorkiln.text.recipes.recipe import Recipe
from tests.tiny import FAMILIES, PROMPTS, assert_holds, error, make_model
from tests.waits import META, MetaAsGpu, real_gpu_never_waiting

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
RECIPE = Recipe("none", 100, "tail", "float32")
OPENING = [5, 6, 7, 8]
# Forks, a sequence that another continues, a repeated one, and one of several chunks.
SEQUENCES = dict(
    enumerate(
        OPENING + rest for rest in ([9], [9, 1, 2], [9, 1, 2], [9, 3], [*range(10, 150)], [4])
    )
)
QWEN_9B = transformers.Qwen3_5TextConfig(
    hidden_size=4096, num_hidden_layers=32, num_key_value_heads=4, linear_num_value_heads=32
)


@pytest.mark.parametrize(("free", "tokens"), [(60e9, 16_384), (2e9, 1220), (0, 1)])
def test_the_budget_follows_free_memory(monkeypatch, free, tokens):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(free), int(80e9)))
    assert budget.default_budget(QWEN_9B, CUDA, torch.bfloat16) == tokens


def test_a_pack_keeps_sequences_times_heads_within_a_kernels_grid():
    short = {number: [number] for number in range(5000)}
    cost = partial(budget.sequence_cost, QWEN_9B, CUDA, 16_384)
    assert 1500 < max(len(pack.paths) for pack in packs(short, 16_384, cost=cost)) <= 65_535 / 32


def load(folder, device=CUDA, dtype=torch.bfloat16):
    config = transformers.AutoConfig.from_pretrained(folder)
    source = find_model(str(folder))
    return load_model(source, find_model_files(source), config, RECIPE, device, dtype)


def packed(model, tokens):
    """A budget of 100 gets a prefix of its own, and one of 1,000 does not."""
    parts = passes.Passes(model, RECIPE, None).run("packed", SEQUENCES, tokens)
    return {number: states for part in parts for number, states in part.items()}


def attention_as_documented(query, key, value, starts, key_starts, *_, scale, window_size, **__):
    """`varlen_attn`: the queries of a sequence are aligned with its last keys."""
    (left, right), group, outputs = window_size, query.shape[1] // key.shape[1], []
    for own, seen in zip(pairwise(starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        keys, values = (one[slice(*seen)].repeat_interleave(group, 1) for one in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[slice(*own)], keys) * scale
        ahead = torch.arange(len(keys)) - torch.arange(len(keys))[own[0] - own[1] :, None]
        hidden = ((left >= 0) & (-ahead > left)) | ((right >= 0) & (ahead > right))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
    return torch.cat(outputs)


def delta_rule_as_documented(q, k, v, *, g, beta, cu_seqlens, chunk_indices, chunk_size, **_):
    """flash-linear-attention's, token by token."""
    lengths = cu_seqlens.diff().tolist()
    chunks = [[n, at // chunk_size] for n, one in enumerate(lengths) for at in range(one)[::64]]
    assert chunk_indices.tolist() == chunks
    q, k = (one[0].repeat_interleave(v.shape[2] // k.shape[2], 1) for one in (q, k))
    q, k = (one / (one.square().sum(-1, keepdim=True) + 1e-6).sqrt() for one in (q, k))
    outputs = []
    for start, end in pairwise(cu_seqlens.tolist()):
        state = torch.zeros(v.shape[2], k.shape[-1], v.shape[-1])
        for at in range(start, end):
            state = state * g[0, at].exp()[:, None, None]
            change = beta[0, at, :, None] * (v[0, at] - torch.einsum("hk,hkv->hv", k[at], state))
            state = state + k[at, :, :, None] * change[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", q[at], state) / q.shape[-1] ** 0.5)
    return torch.stack(outputs)[None], None


def use_delta_rule(monkeypatch, rule):
    fla = SimpleNamespace(chunk_gated_delta_rule=rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", fla)


@pytest.mark.parametrize("tokens", [100, 1000])
@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma", "bert"])
def test_the_kernels_get_the_right_sequences(tiny_model, monkeypatch, family, tokens):
    model = load(tiny_model(family), CPU, torch.float32)
    expected = {number: plain_pass(model, ids, RECIPE) for number, ids in SEQUENCES.items()}
    monkeypatch.setattr(attention, "has_flash_attention", lambda *_: True)
    monkeypatch.setattr(delta_rule, "uses_fla", lambda _: True)
    use_delta_rule(monkeypatch, delta_rule_as_documented)

    def worst(kernel):
        monkeypatch.setattr(attention, "varlen_attn", kernel)
        return max(error(one, expected[number]) for number, one in packed(model, tokens).items())

    def wrong_way(*given, window_size, **named):
        other = (-1, 0) if family == "bert" else (-1, -1)
        return attention_as_documented(*given, window_size=other, **named)

    assert worst(attention_as_documented) < 1e-3
    assert worst(wrong_way) > 0.1


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_pass_never_waits_for_the_gpu(tiny_model, monkeypatch, family, kernels):
    model = load(tiny_model(family), META)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: kernels)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(attention, "varlen_attn", Mock(wraps=attention.varlen_attn))
    monkeypatch.setattr(delta_rule, "_has_fla", lambda: kernels)
    use_delta_rule(monkeypatch, lambda q, k, v, **_: (torch.empty_like(v), None))
    with MetaAsGpu():
        shapes = {number: one.shape for number, one in packed(model, 100).items()}
    assert shapes == {number: (len(ids), 32) for number, ids in SEQUENCES.items()}
    assert attention.varlen_attn.called == (kernels and family != "t5")  # it takes no bias

    *_, last = (one for one in model.modules() if "Norm" in type(one).__name__)
    last.register_forward_hook(lambda *io: io[-1] * io[-1].max().item())
    with MetaAsGpu():
        assert passes.Passes(model, RECIPE, None).fastest_path("auto") != "packed"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "limit"), [("float32", 0.01), ("float16", 0.1), ("bfloat16", 0.1)]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_packed(embed, tmp_path, family, dtype, limit):
    # The usual scale of weights: with larger ones, rounding alone moves a tiny model a lot.
    model = make_model(tmp_path / "model", family, initializer_range=0.05)
    flags = ["--device", "cuda", "--compute-dtype", dtype, "--shard-size", 3]
    run = embed(PROMPTS, *flags, model=model)
    assert run.json["encoder"]["path"] == "packed", run.err
    assert_holds(Cache(tmp_path / "cache"), model, PROMPTS, limit=limit)


@pytest.mark.gpu
def test_weights_go_straight_to_the_device(tiny_model, monkeypatch):
    pytest.importorskip("accelerate")
    folder = tiny_model()
    monkeypatch.setattr(transformers.PreTrainedModel, "to", lambda self, *_, **__: self)
    assert {weight.device for weight in load(folder).parameters()} == {CUDA}


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_pass_never_waits_and_results_arrive_in_pinned_memory(tiny_model, family):
    model = load(tiny_model(family))
    packed(model, 100)  # kernels are compiled and tuned on their first use
    with real_gpu_never_waiting():
        states = packed(model, 100)
    torch.cuda.synchronize()
    assert all(len(states[n]) == len(ids) and states[n].is_pinned() for n, ids in SEQUENCES.items())


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "warned"), [("qwen3_5", True), ("llama", False)])
def test_missing_linear_attention_kernels_get_a_warning(
    embed, tiny_model, monkeypatch, family, warned
):
    monkeypatch.setattr(delta_rule, "_has_fla", lambda: False)
    run = embed(PROMPTS, "--device", "cuda", model=tiny_model(family))
    assert ("flash-linear-attention" in run.err) == warned
