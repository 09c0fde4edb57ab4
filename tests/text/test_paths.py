"""Every way of batching gives what the plain loop gives, or is not used."""

import copy

import pytest
import torch
import transformers

from tensorkiln import Cache
from tensorkiln.text.forward import attention, layers, passes
from tests.tiny import (
    FAMILIES,
    PROMPTS,
    assert_holds,
    error,
    make_model,
    make_tokenizer,
    reference,
    write_prompts,
)


@pytest.mark.parametrize("layer", [None, 2, -1])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_the_plain_loop_when_packed(embed, tiny_model, tmp_path, family, layer):
    model = tiny_model(family)
    run = embed(PROMPTS, *([] if layer is None else ["--layer", layer]), model=model)
    record = run.json["encoder"]
    assert record["path"] == "packed", run.err
    assert record["error"] <= record["limit"] < record["control_error"]
    assert_holds(Cache(tmp_path / "cache"), model, PROMPTS, layer=layer)


def test_the_comparison_catches_another_model(embed, tiny_model, tmp_path):
    embed(PROMPTS)
    [other] = reference(tiny_model(seed=1), [PROMPTS["fox"]])
    assert error(Cache(tmp_path / "cache").get("fox"), other) > 0.5


@pytest.mark.parametrize("path", ["packed", "tree", "prefix", "padded", "plain"])
def test_each_path_is_exact_in_float32(embed, tiny_model, tmp_path, path):
    run = embed(PROMPTS, "--fast-path", path, "--store-dtype", "float32", "--token-budget", 100)
    assert run.json["encoder"]["path"] == path
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), PROMPTS, limit=1e-4)


def ignore_forks(monkeypatch):
    """Each row then sees all rows before it, as in a layer that passes over the pack's shape."""
    monkeypatch.setattr(
        attention, "_additive", lambda sees, dtype: torch.zeros_like(sees, dtype=dtype)
    )


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma"])
def test_rows_that_see_other_prompts_are_caught(embed, tiny_model, tmp_path, monkeypatch, family):
    ignore_forks(monkeypatch)
    run = embed(PROMPTS, model=tiny_model(family))
    assert "The packed path differs" in run.err
    assert run.json["encoder"]["path"] == "padded"
    assert_holds(Cache(tmp_path / "cache"), tiny_model(family), PROMPTS)


def test_positions_that_depend_on_the_batch_get_the_plain_loop(embed, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    model = make_model(tmp_path / "model", rope_parameters=rope, max_position_embeddings=64)
    assert embed(PROMPTS, model=model).json["encoder"]["path"] == "plain"


def test_bfloat16_has_a_wider_limit_that_the_control_still_exceeds(embed, tiny_model, tmp_path):
    record = embed(PROMPTS, "--compute-dtype", "bfloat16").json["encoder"]
    assert record["path"] == "packed"
    assert 0.01 < record["limit"] < record["control_error"]
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), PROMPTS, limit=0.1)


def test_without_a_control_that_fires_nothing_is_batched(embed, tiny_model, tmp_path):
    run = embed(PROMPTS, "--layer", 0)  # embeddings have no context
    assert run.json["encoder"]["path"] == "plain"
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), PROMPTS, layer=0)


def test_a_fault_after_the_trial_is_caught_by_the_sampled_row(embed, tmp_path, monkeypatch):
    honest = passes.Passes.run

    def drifting(self, *arguments, trial=False):
        for part in honest(self, *arguments, trial=trial):
            yield part if trial else {number: states * 1.02 for number, states in part.items()}

    monkeypatch.setattr(passes.Passes, "run", drifting)
    run = embed(PROMPTS, status=1)
    assert "agrees_with_plain_pass: FAILED" in run.err
    assert not list((tmp_path / "cache").glob("*.safetensors"))


def spoil_batches(monkeypatch, spoil):
    """`spoil` gets one sequence's states, and all the sequences that were run with it."""
    honest = passes.Passes.run

    def run(self, path, sequences, *arguments, **options):
        for part in honest(self, path, sequences, *arguments, **options):
            yield part if path == "plain" else {n: spoil(s, sequences) for n, s in part.items()}

    monkeypatch.setattr(passes.Passes, "run", run)


@pytest.mark.parametrize(
    ("flags", "last_token"),
    [
        ([], lambda token: token * 1.02),
        ([], lambda token: token * torch.nan),
        ([], lambda token: token[:0]),
        (["--store-dtype", "float16"], lambda token: token * 1.004),
        (["--compute-dtype", "float16"], lambda token: token * 1.1),
    ],
    ids=["off", "nan", "lost", "stored in float16", "computed in float16"],
)
def test_the_trial_sees_one_wrong_token_of_the_longest_prompt(
    embed, monkeypatch, flags, last_token
):
    def spoil(states, _):
        is_long = len(states) > len(PROMPTS["long"])
        return torch.cat([states[:-1], last_token(states[-1:])]) if is_long else states

    spoil_batches(monkeypatch, spoil)
    run = embed(PROMPTS, "--fast-path", "padded", "--shard-size", 4, *flags)
    assert "The padded path differs" in run.err
    assert run.json["encoder"]["path"] == "plain"


def test_a_trial_on_prompts_of_one_length_still_tries_padding(embed, monkeypatch):
    spoil_batches(monkeypatch, lambda states, batch: states * len(set(map(len, batch.values()))))
    alike = {animal: f"a red {animal} at dawn" for animal in ("fox", "hen")}
    run = embed(alike, "--fast-path", "padded", "--template", "none")
    assert run.json["encoder"]["path"] == "plain"


def limit_memory(monkeypatch, tokens):
    honest = layers.EarlyExit.__call__

    def forward(self, inputs):
        if inputs["input_ids"].numel() > tokens:
            raise torch.OutOfMemoryError("out of memory")
        return honest(self, inputs)

    monkeypatch.setattr(layers.EarlyExit, "__call__", forward)


def test_out_of_memory_halves_the_budget(embed, tiny_model, tmp_path, monkeypatch):
    limit_memory(monkeypatch, 200)
    assert "Out of memory. Going on with a budget of" in embed(PROMPTS).err
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), PROMPTS)


def test_out_of_memory_on_one_prompt_is_an_error(embed, monkeypatch):
    limit_memory(monkeypatch, 20)
    assert "Lower --max-length" in embed(PROMPTS, status=1).err


def test_layers_above_the_chosen_one_are_skipped(embed):
    from transformers.models.llama.modeling_llama import LlamaAttention

    batched = set()

    def note(module, _, output):
        if isinstance(module, LlamaAttention) and len(output[0]) > 1:
            batched.add(module.layer_idx)

    with torch.nn.modules.module.register_module_forward_hook(note):
        embed(PROMPTS, "--layer", -3, "--fast-path", "padded")
    assert batched == {0, 1}


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "t5"])
def test_many_batches_in_several_lanes(embed, tiny_model, tmp_path, monkeypatch, family):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    many = {f"p{n}": f"{n % 3} foxes and {n} hens" + "!" * n for n in range(16)}
    embed(many, "--layer", 3, "--token-budget", 100, model=tiny_model(family))
    assert_holds(Cache(tmp_path / "cache"), tiny_model(family), many, layer=3)


@pytest.mark.parametrize("layer", [None, -2])
def test_qwen3_5_as_it_is_published_with_a_vision_tower(embed, tmp_path, layer):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=FAMILIES["qwen3_5"][2], vision_config=vision | {"out_hidden_size": 32}
    )
    torch.manual_seed(0)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    run = embed(PROMPTS, *([] if layer is None else ["--layer", layer]), model=tmp_path / "model")
    assert run.json["encoder"]["path"] == "packed", run.err
    assert_holds(Cache(tmp_path / "cache"), tmp_path / "model", PROMPTS, layer=layer)


def test_a_trial_of_one_prompt_still_has_a_fork(embed, monkeypatch):
    embed({"x": "x"})
    ignore_forks(monkeypatch)
    assert embed({"long": PROMPTS["long"]}).json["encoder"]["path"] == "padded"


_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_PLAIN = FAMILIES["llama"][2]
_BOTH_WAYS = FAMILIES["bert"][2]
ARCHITECTURES = {
    **dict.fromkeys(("gemma", "llama", "qwen2", "qwen3"), ("packed", _PLAIN)),
    **{
        kind: ("packed", _PLAIN | {"sliding_window": 16})
        for kind in ("mistral", "gemma2", "gemma3_text")
    },
    "qwen2_5_vl_text": ("packed", _PLAIN | {"rope_parameters": _ROPE}),
    "qwen2_5_vl": (
        "packed",
        {"text_config": _PLAIN | {"rope_parameters": _ROPE}, "vision_config": _TOWER},
    ),
    "qwen3_vl_text": ("packed", _PLAIN | {"rope_parameters": _ROPE}),
    "qwen3_moe": ("packed", _PLAIN | _EXPERTS),
    "qwen3_5_moe_text": (
        "packed",
        FAMILIES["qwen3_5"][2] | _EXPERTS | {"shared_expert_intermediate_size": 16},
    ),
    "roberta": ("packed", _BOTH_WAYS),
    "modernbert": ("packed", _BOTH_WAYS | {"local_attention": 16, "pad_token_id": 0}),
    "clip_text_model": ("packed", _BOTH_WAYS | {"max_position_embeddings": 256}),
    "mpnet": ("padded", _BOTH_WAYS),  # its attention is its own
    "lfm2": ("padded", _PLAIN | {"full_attn_idxs": [1]}),  # it has short convolutions
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_finds_its_path_without_a_failed_trial(embed, tmp_path, kind):
    (path, sizes), model = ARCHITECTURES[kind], tmp_path / "model"
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(sizes))
    transformers.AutoModel.from_config(config).save_pretrained(model)
    make_tokenizer().save_pretrained(model)
    run = embed(PROMPTS, model=model)
    assert (run.json["encoder"]["path"], run.json["checked"]) == (path, 1), run.err
    assert "Falling back" not in run.err
    assert_holds(Cache(tmp_path / "cache"), model, PROMPTS)


def test_a_path_that_cannot_suit_the_recipe_is_named_as_unused(embed):
    run = embed(PROMPTS, "--fast-path", "tree", "--padding", "masked", "--max-length", 200)
    assert "--fast-path tree is not used: the recipe stores masked pads" in run.err
    assert run.json["encoder"]["path"] == "padded"


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_common_prefix_is_computed_once_for_all_shards(
    embed, tiny_model, tmp_path, monkeypatch, family
):
    honest, computed = passes.PackedModel.compute_prefix, []
    monkeypatch.setattr(
        passes.PackedModel,
        "compute_prefix",
        lambda self, ids: computed.append(ids) or honest(self, ids),
    )
    prompts = {letter: f"{letter} fox" for letter in "abcdefghijk"}
    assert embed(prompts, "--shard-size", 4, model=tiny_model(family)).json["shards"] == 3
    assert len(computed) == 1
    assert_holds(Cache(tmp_path / "cache"), tiny_model(family), prompts)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_the_trial_reaches_the_end_of_a_large_pack(embed, tiny_model, monkeypatch, family):
    honest = passes.PackedModel.__call__

    def wrong_far_in(*given):
        states = honest(*given)
        return torch.cat([states[:2000], states[2000:] * 1.1])

    monkeypatch.setattr(passes.PackedModel, "__call__", wrong_far_in)
    run = embed(PROMPTS, "--token-budget", 3000, model=tiny_model(family))
    assert "The packed path differs" in run.err


def test_a_long_prompt_after_a_common_prefix_in_a_recurrent_model(embed, tiny_model, tmp_path):
    prompts = {"long": PROMPTS["long"] * 8, "fox": "a fox"}
    assert embed(prompts, model=tiny_model("qwen3_5")).json["encoder"]["path"] == "packed"
    assert_holds(Cache(tmp_path / "cache"), tiny_model("qwen3_5"), prompts)


@pytest.mark.parametrize("fault", [TypeError, AttributeError, KeyError])
def test_a_fault_of_ours_stops_the_run_and_has_a_way_round(embed, monkeypatch, fault):
    def broken(*_, **__):
        raise fault("no such thing")

    monkeypatch.setattr(passes, "packs", broken)
    run = embed(PROMPTS, status=1)
    assert f"raised {fault.__name__}" in run.err
    assert run.err.endswith("use --fast-path padded.\n")
    assert embed(None, "--fast-path", "padded").json["encoder"]["path"] == "padded"


def test_a_path_that_the_device_turns_down_gives_way(embed, monkeypatch):
    def refusing(*_, **__):
        raise RuntimeError("no kernel")

    monkeypatch.setattr(passes, "packs", refusing)
    run = embed(PROMPTS)
    assert "does not run on this model (no kernel)" in run.err
    assert run.json["encoder"]["path"] == "padded"


def test_the_plain_pass_is_never_held_against_itself(cli, tiny_model, tmp_path):
    flags = ["--model", tiny_model(), "--prompts", write_prompts(tmp_path / "p.jsonl", PROMPTS)]
    plain = cli("embed", *flags, "--out", tmp_path / "plain", "--fast-path", "plain")
    assert "No row was held against the plain pass, since that pass made them all." in plain.out
    assert "Held 1 sampled row against" in cli("embed", *flags, "--out", tmp_path / "fast").out
