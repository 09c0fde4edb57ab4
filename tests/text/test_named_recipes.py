"""Each named recipe gives what its pipeline's own `encode_prompt` gives."""

import functools
import json
import shutil
from types import SimpleNamespace

import diffusers
import pytest
import torch
from pydantic import ValidationError

from tensorkiln import Cache
from tensorkiln.core.fingerprint import digest_file
from tensorkiln.store.update import update
from tensorkiln.text.pipeline import PROMPTS as PIPELINE
from tensorkiln.text.recipes.named import RECIPES
from tensorkiln.text.settings import EmbedSettings
from tensorkiln.training.families import FAMILIES
from tests.text.pipelines import encode_prompt, make_pipeline
from tests.tiny import assert_holds, error, reference, write_prompts

PROMPTS = {
    "fox": "a red {} fox",
    "untidy": "  cafÃ© &amp;amp; “tea”\n\tin the  garden ",
    "long": "a lighthouse on a cliff, waves breaking below, gulls overhead, oil on canvas " * 8,
}
# The pipeline, the path that the recipe should get, and a mistake that the test has to notice.
CASES = {
    "z-image": ("ZImagePipeline", "packed", ["--layer", -1]),
    "qwen-image": ("QwenImagePipeline", "packed", ["--drop-tokens", 33]),
    "flux2-klein": ("Flux2KleinPipeline", "padded", ["--padding", "unmasked"]),
    "flux-t5": ("FluxPipeline", "packed", ["--padding", "masked"]),
    "sd3-t5": ("StableDiffusion3Pipeline", "packed", ["--padding", "masked"]),
    "flux-clip": ("FluxPipeline", "padded", ["--clean", "wan"]),
    "wan": ("WanPipeline", "packed", ["--clean", "none"]),
}
EXACT = ["--store-dtype", "float32"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return make_pipeline(name, folder), folder

    return save


def matches(cache, pipeline, recipe, id, text):
    expected = encode_prompt(pipeline, recipe, text)
    stored = cache.batch([id], pad_to=len(expected))[0][0] if recipe == "wan" else cache.get(id)
    if stored.shape != expected.shape:
        return False
    return bool(((stored - expected).norm(dim=-1) <= 1e-3 * expected.norm(dim=-1)).all())


def test_every_name_is_tested():
    """The tests of training sets hold those of Stable Diffusion's CLIP encoders."""
    in_sets = {name for family in FAMILIES.values() for name in family.recipes}
    assert set(RECIPES) == {"moss-image", *CASES, *in_sets}


@pytest.mark.parametrize("recipe", CASES)
def test_a_recipe_equals_its_pipeline(embed, saved, tmp_path, recipe):
    name, path, _ = CASES[recipe]
    pipeline, folder = saved(name)
    run = embed(PROMPTS, "--recipe", recipe, *EXACT, model=folder)
    assert (run.json["encoder"]["path"], run.json["truncated"]) == (path, 1), run.err
    for id, text in {"": "", **PROMPTS}.items():
        assert matches(Cache(tmp_path / "cache"), pipeline, recipe, id, text), id


@pytest.mark.parametrize("recipe", CASES)
def test_a_flag_overrides_a_field_and_the_comparison_notices(embed, saved, tmp_path, recipe):
    name, _, mistake = CASES[recipe]
    pipeline, folder = saved(name)
    text = PROMPTS["untidy"]
    embed({"a": text}, "--recipe", recipe, *EXACT, *mistake, "--fast-path", "plain", model=folder)
    assert not matches(Cache(tmp_path / "cache"), pipeline, recipe, "a", text)


def test_pads_go_on_the_tokenizers_side(embed, tmp_path):
    pipeline = make_pipeline("FluxPipeline", tmp_path / "flux")
    pipeline.tokenizer_2.padding_side = "left"
    config = tmp_path / "flux/tokenizer_2/tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"padding_side": "left"}))
    embed({"a": "a fox"}, "--recipe", "flux-t5", *EXACT, model=tmp_path / "flux")
    assert matches(Cache(tmp_path / "cache"), pipeline, "flux-t5", "a", "a fox")


def test_the_default_recipe_by_name_is_the_same_cache(embed):
    embed({"a": "a fox"})
    assert embed({"a": "a fox"}, "--recipe", "moss-image").json["encoded"] == 0


def test_a_known_pipeline_brings_its_recipe(embed, saved):
    _, folder = saved("ZImagePipeline")
    assert "using the recipe z-image" in embed({"a": "a fox"}, model=folder).err
    assert embed({"a": "a fox"}, "--recipe", "z-image", model=folder).json["encoded"] == 0


def test_a_pipeline_with_several_recipes_asks(embed, saved):
    _, folder = saved("FluxPipeline")
    assert "--recipe flux-t5 or --recipe flux-clip" in embed(PROMPTS, model=folder, status=2).err
    chosen = embed(PROMPTS, "--subfolder", "text_encoder_2", "--dry-run", model=folder)
    assert "using the recipe flux-t5" in chosen.err


@pytest.mark.parametrize("name", ["StableDiffusionPipeline", "StableDiffusion3Pipeline"])
def test_later_recipes_leave_a_pipelines_default_as_it_was(embed, saved, name):
    run = embed({"a": "a fox"}, model=saved(name)[1])
    assert ("using the recipe sd3-t5" if "3" in name else "Give --recipe sd-clip") in run.err


def test_only_clip_has_text_embeds(embed):
    assert "needs a CLIP text encoder" in embed(PROMPTS, "--text-embeds", status=2).err


def test_an_unknown_pipeline_gets_a_warning(embed, saved, tmp_path):
    folder = shutil.copytree(saved("ZImagePipeline")[1], tmp_path / "new")
    (folder / "model_index.json").write_text('{"_class_name": "NewPipeline"}')
    assert "NewPipeline, and no recipe is known" in embed(PROMPTS, "--dry-run", model=folder).err
    assert "no recipe" not in embed(PROMPTS, "--dry-run", "--recipe", "z-image", model=folder).err


@pytest.mark.parametrize("name", sorted({n for one in RECIPES.values() for n in one.pipelines}))
def test_the_known_pipelines_exist(name):
    assert name in dir(diffusers)


def test_a_recipe_for_another_pipeline_is_refused(embed, saved):
    run = embed(PROMPTS, "--recipe", "sd3-t5", model=saved("FluxPipeline")[1], status=2)
    assert "text_encoder_3/config.json" in run.err


def test_only_the_recipes_own_files_are_downloaded(embed, saved, monkeypatch):
    import huggingface_hub as hub

    folder, fetched = saved("FluxPipeline")[1], set()
    files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]

    def download(name, file, revision):
        fetched.add(file)
        return folder / file

    def metadata(url):
        return SimpleNamespace(etag=digest_file(folder / url, sha256=True))

    monkeypatch.setattr(hub.HfApi, "list_repo_files", lambda *_, **__: files)
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: None)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub, "hf_hub_url", lambda name, file, revision: file)
    monkeypatch.setattr(hub, "get_hf_file_metadata", metadata)
    flags = ["--recipe", "flux-t5", "--revision", "0" * 40]
    embed({"a": "a fox"}, *flags, "--dry-run", model="studio/flux")
    assert not any(file.endswith(".safetensors") for file in fetched)
    embed({"a": "a fox"}, *flags, model="studio/flux")
    wanted = {"model_index.json", "text_encoder_2", "tokenizer_2"}
    assert {file.split("/")[0] for file in fetched} == wanted


def test_every_field_is_part_of_the_key(embed, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("bert"), tmp_path / "model")
    for part in ("text_encoder_2", "tokenizer_2"):
        shutil.copytree(tiny_model("bert"), model / part)
    embed({"a": "a fox"}, "--recipe", "moss-image", model=model)
    for flag, value in {
        "template": "draw {}",
        "clean": "wan",
        "max-length": 100,
        "truncate": "prompt",
        "padding": "masked",
        "layer": 2,
        "output": "pooled",
        "drop-tokens": 1,
        "subfolder": "text_encoder_2",
    }.items():
        run = embed(None, f"--{flag}", value, model=model, status=2)
        assert f"{flag.replace('-', '_')}: was" in run.err


def test_template_arguments_from_flags(embed, tmp_path):
    embed({"a": "a fox"})
    thinking = len(Cache(tmp_path / "cache").get("a"))
    assert embed(None, "--template-arguments.enable_thinking", "true").json["encoded"] == 0
    flags = ["--template-arguments.enable_thinking", "false"]
    assert "template_arguments: was unset" in embed(None, *flags, status=2).err
    embed(None, *flags, "--rebuild")
    assert len(Cache(tmp_path / "cache").get("a")) == thinking - 1


def test_layers_side_by_side_in_the_order_given(embed, tiny_model, tmp_path):
    embed({"a": "a fox", "b": "a hen"}, "--layer", -1, 1)
    expected = torch.cat([reference(tiny_model(), ["a fox"], layer=n)[0] for n in (-1, 1)], -1)
    assert error(Cache(tmp_path / "cache").get("a"), expected) < 0.005


def test_a_recipe_of_ones_own(tiny_model, tmp_path):
    prompts = {"a": "a fox", "b": "a hen"}
    common = {"model": str(tiny_model()), "out": tmp_path / "cache", "compute_dtype": "float32"}
    common["prompts"] = [write_prompts(tmp_path / "prompts.jsonl", prompts)]
    own = {"template": "draw {} for {me}", "layer": 1}
    update(PIPELINE, EmbedSettings(**common, recipe=own, layer=2))
    rendered = {id: f"draw {text} for {{me}}" for id, text in prompts.items()}
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), rendered, chat=False, layer=2)
    with pytest.raises(ValidationError, match=r"1 validation error.*\nrecipe\.layers"):
        EmbedSettings(**common, recipe={"layers": [1]})


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("llama", ["--recipe", "flux"], "Choose from moss-image, z-image"),
        ("llama", ["--template", "chatml"], "one {} where the prompt goes"),
        ("llama", ["--recipe", "qwen-image", "--max-length", 30], "leaves nothing"),
        ("llama", ["--recipe", "flux2-klein"], "--layer 9"),
        ("llama", ["--output", "pooled"], "no pooled output"),
        ("llama", ["--template-arguments.tokenize", "true"], "check --template-arguments"),
        ("bert", ["--output", "pooled", "--layer", 1], "Drop --layer"),
        ("bert", ["--output", "pooled"], "has no tokens"),
        ("bert", ["--output", "pooled", "--template", "a {}"], "pooler.dense"),
    ],
)
def test_impossible_recipes_are_refused(embed, tiny_model, family, flags, message):
    assert message in embed({"a": "a fox"}, *flags, model=tiny_model(family), status=2).err


def test_the_inpainting_pipeline_of_flux2_klein_is_known(embed, saved, tmp_path):
    folder = shutil.copytree(saved("Flux2KleinPipeline")[1], tmp_path / "new")
    (folder / "model_index.json").write_text('{"_class_name": "Flux2KleinInpaintPipeline"}')
    assert "using the recipe flux2-klein" in embed(PROMPTS, "--dry-run", model=folder).err


@pytest.mark.parametrize("alone", [False, True])
def test_flux_clip_does_not_fit_an_encoder_with_a_projection(embed, saved, tmp_path, alone):
    pipeline, folder = saved("StableDiffusion3Pipeline")
    if alone:
        for part in ("text_encoder", "tokenizer"):
            shutil.copytree(folder / part, tmp_path / "clip", dirs_exist_ok=True)
        folder = tmp_path / "clip"
    run = embed({"a": "a fox"}, "--recipe", "flux-clip", model=folder, status=2)
    assert "CLIPTextModelWithProjection" in run.err
    remedy = ["--template", "none", "--output", "pooled", "--subfolder", "text_encoder"]
    assert "text_projection of" in embed(None, *remedy, *EXACT, model=folder).err
    ids = pipeline.tokenizer("a fox", return_tensors="pt").input_ids
    projected = pipeline.text_encoder(ids).text_embeds[0]
    stored = Cache(tmp_path / "cache").get("a")
    assert error(pipeline.text_encoder.text_projection(stored), projected) < 1e-4


def test_the_encoders_that_a_cache_leaves_out_are_named(embed, saved):
    sd3, flux = saved("StableDiffusion3Pipeline")[1], saved("FluxPipeline")[1]
    for flags in ([], ["--recipe", "sd3-t5"]):
        run = embed({"a": "a fox"}, "--dry-run", *flags, model=sd3)
        assert "Not used: 'text_encoder', 'text_encoder_2'" in run.err
    assert "warning" not in embed(None, "--dry-run", "--recipe", "flux-t5", model=flux).err


def test_a_recipe_for_another_model_or_pipeline_gets_a_warning(embed, saved, tiny_model):
    run = embed({"a": "a fox"}, "--dry-run", "--recipe", "z-image")
    assert "written for a qwen3 model" in run.err
    assert (
        "warning"
        not in embed(None, "--dry-run", "--recipe", "z-image", model=tiny_model("qwen3")).err
    )
    run = embed(None, "--dry-run", "--recipe", "z-image", model=saved("Flux2KleinPipeline")[1])
    assert "Its own is flux2-klein" in run.err


def test_a_mistyped_subfolder(embed, saved, tiny_model):
    run = embed(PROMPTS, "--subfolder", "text_encodr_2", model=saved("FluxPipeline")[1], status=2)
    assert "Did you mean text_encoder_2?" in run.err
    assert "Drop the flag" in embed(None, "--subfolder", "encoder", status=2).err
    assert "is not used" in embed(None, "--subfolder", "text_encoder", "--dry-run").err
    alone = embed({"a": "a fox"}, "--recipe", "flux-t5", "--dry-run", model=tiny_model("t5"))
    assert "warning" not in alone.err
