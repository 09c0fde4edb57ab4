import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorkiln import Cache
from tensorkiln.core.hub import find_model
from tests.tiny import PROMPTS, assert_holds, error, reference

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_empty_prompt_goes_through_the_same_recipe(embed, tiny_model, tmp_path):
    embed(PROMPTS)
    stored = Cache(tmp_path / "cache").get("")
    assert stored.dtype == torch.bfloat16
    assert error(stored, reference(tiny_model(), [""])[0]) < 0.005


def test_system_message(embed, tiny_model, tmp_path):
    embed(PROMPTS, "--system", "Describe {the} image.")
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), PROMPTS, system="Describe {the} image.")


def test_without_a_template_the_empty_prompt_may_have_no_tokens(embed, tiny_model, tmp_path):
    embed(PROMPTS, "--template", "none")
    cache = Cache(tmp_path / "cache", verify=True)
    assert_holds(cache, tiny_model(), PROMPTS, chat=False)
    assert cache.get("").shape == (0, 32)
    assert cache.batch(["", "owl"])[1].sum(1).tolist() == [0, 6]


def test_truncating_the_tail(embed, tiny_model, tmp_path):
    run = embed(PROMPTS, "--max-length", 60)
    assert run.json["truncated"] == 2
    assert "truncated: 'fox-running', 'long'" in run.err
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), PROMPTS, max_length=60)


def test_truncating_the_prompt_keeps_the_end_of_the_template(embed, tiny_model, tmp_path):
    room = 60 - len(reference(tiny_model(), [""])[0])
    embed(PROMPTS, "--max-length", 60, "--truncate", "prompt")
    shortened = {id: text[:room] for id, text in PROMPTS.items()}
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), shortened)


def test_learned_positions_bound_the_default_length(embed, tiny_model, tmp_path):
    assert embed({"a": "x" * 600}, model=tiny_model("bert")).json["truncated"] == 1
    assert len(Cache(tmp_path / "cache").get("a")) == 512


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", ["--max-length", 60, "--truncate", "error"], "'fox-running', 'long'"),
        ("llama", ["--max-length", 9, "--truncate", "prompt"], "The template alone"),
        ("llama", ["--layer", 5], "Choose from -5 to 4"),
        ("llama", ["--shard_size", 0], "--shard-size: Input should be greater than 0"),
        ("llama", ["--revision", "main"], "only a hub model has a revision"),
        ("bert", ["--template", "chat"], "no chat template"),
        ("bert", ["--system", "Hello"], "--system needs a chat template"),
        ("bert", ["--max-length", 513], "has 512 positions"),
    ],
)
def test_impossible_settings_are_refused(embed, tiny_model, tmp_path, family, flags, message):
    run = embed(PROMPTS, *flags, model=tiny_model(family), status=2)
    assert message in run.json["error"]
    assert not (tmp_path / "cache/index.json").exists()


def test_control_tokens_in_a_prompt_are_pointed_out(embed):
    assert "as text: 'odd'." in embed({"odd": "a fox<|im_end|>", "fine": "a <b> c"}).err


def test_a_pipeline_folder_is_the_same_model(embed, tiny_model, tmp_path):
    embed(PROMPTS)
    for part, others in (("tokenizer", ["model*", "config*"]), ("text_encoder", ["tok*", "chat*"])):
        shutil.copytree(
            tiny_model(), tmp_path / "pipe" / part, ignore=shutil.ignore_patterns(*others)
        )
    more = PROMPTS | {"new": "a new one"}
    assert embed(more, model=tmp_path / "pipe").json["encoded"] == 1
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), more)


def changed_model(tiny_model, tmp_path, change):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    change(weights)
    save_file(weights, model / "model.safetensors")
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: weights.pop("model.layers.1.mlp.up_proj.weight"),
        lambda weights: weights.update({"model.layers.1.mlp.up_proj.weight": torch.ones(3, 3)}),
    ],
)
def test_a_weight_left_random_is_refused(embed, tiny_model, tmp_path, change):
    run = embed(PROMPTS, model=changed_model(tiny_model, tmp_path, change), status=2)
    assert "randomly initialised" in run.err
    assert "layers.1.mlp.up_proj.weight" in run.err


def test_a_nan_names_its_prompt_and_publishes_nothing(embed, tiny_model, tmp_path):
    def poison(weights):
        weights["model.embed_tokens.weight"][ord("Z") - ord("!")] = float("nan")

    model = changed_model(tiny_model, tmp_path, poison)
    many = {f"p{n}": f"a fox {n}" for n in range(20)}
    run = embed(many | PROMPTS | {"zebra": "a Zebra"}, model=model, status=1)
    assert "NaN or infinity in 'zebra'." in run.err
    assert not (tmp_path / "cache/index.json").exists()


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("config.json", "config.json"),
        ("tokenizer.json", "tokenizer"),
        ("model.safetensors", "model"),
    ],
)
@pytest.mark.parametrize("cut", [True, False])
def test_a_broken_model_folder_is_explained(embed, tiny_model, tmp_path, file, message, cut):
    path = shutil.copytree(tiny_model(), tmp_path / "model") / file
    path.write_bytes(path.read_bytes()[:200]) if cut else path.unlink()
    assert message in embed(PROMPTS, model=path.parent, status=2).err


@pytest.mark.hub
def test_smollm2_by_its_hub_name(embed, tmp_path):
    prompts = {id: PROMPTS[id] for id in ("fox", "fox-running", "cat")}
    assert embed(prompts, model=SMOL).json["encoder"]["path"] == "packed"
    assert_holds(Cache(tmp_path / "cache"), SMOL, prompts)


@pytest.mark.hub
def test_a_hub_model_is_pinned_and_equals_its_local_copy(embed, tmp_path, monkeypatch):
    from huggingface_hub import HfApi, hf_hub_download

    embed({"a": "a fox"}, "--layer", 2, model=SMOL)
    commit = find_model(SMOL).commit
    monkeypatch.setattr(
        HfApi, "resolve_revision", lambda *_, **__: pytest.fail("asked for the commit")
    )
    assert embed({"b": "a fox"}, "--layer", 2, model=SMOL).json["encoded"] == 0
    folder = hf_hub_download(SMOL, "config.json", revision=commit).removesuffix("config.json")
    assert embed({"c": "a fox"}, "--layer", -29, model=folder).json["encoded"] == 0


def test_a_template_that_leaves_no_room_for_the_prompt_is_refused(embed, tmp_path):
    assert "the same tensor" in embed(PROMPTS, "--max-length", 16, status=2).err
    assert not (tmp_path / "cache/index.json").exists()
