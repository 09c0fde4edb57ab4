"""Every way of batching gives what the plain loop gives, or is not used."""

import pytest
import torch
import transformers

from tensorkiln import Cache
from tensorkiln.text import passes
from tests.tiny import FAMILIES, PROMPTS, assert_holds, error, make_model, make_tokenizer, reference

FASTEST = {
    "llama": "tree",
    "qwen3": "tree",
    "qwen3_5": "prefix",
    "gemma": "prefix",
    "gpt2": "padded",
    "bert": "padded",
    "t5": "padded",
}


@pytest.mark.parametrize("layer", [None, 2, -1])
@pytest.mark.parametrize("family", FASTEST)
def test_each_family_matches_the_plain_loop_on_its_fastest_path(
    embed, tiny_model, tmp_path, family, layer
):
    model = tiny_model(family)
    run = embed(PROMPTS, *([] if layer is None else ["--layer", layer]), model=model)
    record = run.json["encoder"]
    assert record["path"] == FASTEST[family], run.err
    assert record["error"] <= record["limit"] < record["control_error"]
    assert_holds(Cache(tmp_path / "cache"), model, PROMPTS, layer=layer)


def test_the_comparison_catches_another_model(embed, tiny_model, tmp_path):
    embed(PROMPTS)
    [other] = reference(tiny_model(seed=1), [PROMPTS["fox"]])
    assert error(Cache(tmp_path / "cache").get("fox"), other) > 0.5


@pytest.mark.parametrize("path", ["tree", "prefix", "padded", "plain"])
def test_each_path_is_exact_in_float32(embed, tiny_model, tmp_path, path):
    run = embed(PROMPTS, "--fast-path", path, "--store-dtype", "float32", "--token-budget", 100)
    assert run.json["encoder"]["path"] == path
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), PROMPTS, limit=1e-4)


@pytest.mark.parametrize(
    ("family", "fallback"), [("qwen3_5", "prefix"), ("gemma", "prefix"), ("bert", "padded")]
)
def test_a_tree_that_a_model_ignores_is_caught(embed, tiny_model, tmp_path, family, fallback):
    run = embed(PROMPTS, "--fast-path", "tree", model=tiny_model(family))
    assert "The tree path" in run.err
    assert f"Falling back to {fallback}" in run.err
    assert run.json["encoder"]["path"] == fallback
    assert_holds(Cache(tmp_path / "cache"), tiny_model(family), PROMPTS)


def test_positions_that_depend_on_the_batch_get_the_plain_loop(embed, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    model = make_model(tmp_path / "model", rope_parameters=rope, max_position_embeddings=64)
    assert embed(PROMPTS, model=model).json["encoder"]["path"] == "plain"


def test_bfloat16_has_a_wider_limit_that_the_control_still_exceeds(embed, tiny_model, tmp_path):
    record = embed(PROMPTS, "--compute-dtype", "bfloat16").json["encoder"]
    assert record["path"] == "tree"
    assert 0.05 < record["limit"] < record["control_error"]
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), PROMPTS, limit=record["limit"])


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
    honest = passes.EarlyExit.__call__

    def forward(self, inputs):
        if inputs["input_ids"].numel() > tokens:
            raise torch.OutOfMemoryError("out of memory")
        return honest(self, inputs)

    monkeypatch.setattr(passes.EarlyExit, "__call__", forward)


def test_out_of_memory_halves_the_budget(embed, tiny_model, tmp_path, monkeypatch):
    limit_memory(monkeypatch, 200)
    assert "Out of memory. Going on with a budget of 256" in embed(PROMPTS).err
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
    assert run.json["encoder"]["path"] == "prefix", run.err
    assert_holds(Cache(tmp_path / "cache"), tmp_path / "model", PROMPTS, layer=layer)


def test_a_trial_of_one_prompt_still_has_a_fork(embed, tiny_model):
    model, flags = tiny_model("qwen3_5"), ["--fast-path", "tree"]
    embed({"x": "x"}, *flags, model=model)
    assert embed({"long": PROMPTS["long"]}, *flags, model=model).json["encoder"]["path"] == "prefix"
