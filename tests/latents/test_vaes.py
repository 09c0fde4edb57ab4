import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorkiln import Cache
from tensorkiln.compute import winograd
from tensorkiln.vision.batches import BatchEncoder
from tensorkiln.vision.latents import model as latent_model
from tensorkiln.vision.latents.fast import fast_copy
from tensorkiln.vision.latents.model import LatentModel
from tests.latents.vaes import (
    FAMILIES,
    as_input,
    error,
    make_vae,
    pipelines_latents,
    save_pipeline,
)
from tests.vision.helpers import picture
from tests.waits import META, MetaAsGpu, real_gpu_never_waiting

WEIGHTS = "vae/diffusion_pytorch_model.safetensors"
PIXELS = as_input([picture(64, 64)])


@pytest.fixture
def two_lanes():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_what_its_pipeline_gives(latents, family, monkeypatch, two_lanes):
    monkeypatch.setattr(winograd, "_NARROWEST", 16)  # half of the layers
    picture(128, 32, 1).save("photos/wide.png")
    assert latents(model=family).json["checked"] == 1
    vae, cache = make_vae(family), Cache("cache")
    for id, pixels in (("a.png", PIXELS), ("wide.png", as_input([picture(128, 32, 1)]))):
        mean, std = cache.tensors(id)["mean"], cache.tensors(id)["std"]
        assert torch.equal(cache.get(id), mean)
        assert error(mean, pipelines_latents(family, vae, pixels)) < 1e-4
        assert error(mean + 2 * std, pipelines_latents(family, vae, pixels, 2)) < 1e-4
        assert error(mean, pipelines_latents(family, vae, pixels.flip(1))) > 0.005


@pytest.mark.parametrize("family", ["sd", "playground", "flux", "flux2", "wan"])
def test_a_vaes_own_folder_is_the_same_model(latents, pipeline, family):
    latents(model=family)
    assert latents(model=pipeline(family) / "vae").json["encoded"] == 0


def no_shift(monkeypatch, affine=latent_model.affine):
    monkeypatch.setattr(latent_model, "affine", lambda *a: (0 * affine(*a)[0], affine(*a)[1]))


def inverted_std(monkeypatch, affine=latent_model.affine):
    monkeypatch.setattr(latent_model, "affine", lambda *a: (affine(*a)[0], 1 / affine(*a)[1]))


def swapped_channels(monkeypatch, encode=LatentModel.encode):
    monkeypatch.setattr(
        LatentModel, "encode", lambda m, b: encode(m, {"pixels": b["pixels"].flip(-1)})
    )


def variance_for_std(monkeypatch, encode=LatentModel.encode):
    def wrong(model, batch):
        right = encode(model, batch)
        return right | {"std": right["std"] ** 2}

    monkeypatch.setattr(LatentModel, "encode", wrong)


@pytest.mark.parametrize("fault", [no_shift, inverted_std, swapped_channels, variance_for_std])
@pytest.mark.parametrize(
    ("family", "dtype"), [("flux", "bfloat16"), ("flux2", "float32"), ("wan", "float32")]
)
def test_the_check_catches_wrong_controls(latents, monkeypatch, family, dtype, fault):
    flags = "--compute-dtype", dtype, "--store-dtype", "bfloat16"
    with monkeypatch.context() as patch:
        fault(patch)
        assert "agrees_with_plain_pass: FAILED" in latents(*flags, model=family, status=1).err
    assert not list(Path("cache").glob("*.safetensors"))
    latents(*flags, model=family)


@pytest.mark.parametrize("says_so", [True, False])
def test_a_vae_that_overflows_in_float16_stores_no_nan(latents, says_so):
    vae = make_vae("sdxl", force_upcast=says_so)
    vae.encoder.conv_in.weight.mul_(2e5)
    model = save_pipeline(Path("hot"), "sdxl", vae)
    said = latents("--compute-dtype", "float16", model=model, status=0 if says_so else 1).err
    if not says_so:
        assert "use bfloat16" in said
        assert not list(Path("cache").glob("*.safetensors"))
        latents("--compute-dtype", "bfloat16", model=model)
    assert ("force_upcast" in said) == says_so
    assert error(Cache("cache").get("a.png"), pipelines_latents("sdxl", vae, PIXELS)) < 0.1


def test_a_tiny_deviation_is_no_false_alarm_in_float16(latents):
    vae = make_vae("sd")
    vae.quant_conv.bias[4:] -= 26
    latents("--store-dtype", "float16", model=save_pipeline(Path("sure"), "sd", vae))
    assert 0 < Cache("cache").tensors("a.png")["std"].max() < 1e-5


@pytest.mark.parametrize(
    "options",
    [{"variant": "fp16"}, {"safe_serialization": False}, {"max_shard_size": "40KB"}],
    ids=str,
)
def test_weights_as_they_are_saved(latents, options):
    latents(model=save_pipeline(Path("saved"), "flux", **options))
    expected = pipelines_latents("flux", make_vae("flux"), PIXELS)
    assert error(Cache("cache").get("a.png"), expected) < 1e-4


def test_the_old_names_and_defaults_of_stable_diffusion_1(latents):
    vae = make_vae("sd", scaling_factor=0.18215)
    model = save_pipeline(Path("old"), "sd", vae)
    weights = load_file(model / WEIGHTS)
    for new, old in {
        "to_q": "query",
        "to_k": "key",
        "to_v": "value",
        "to_out.0": "proj_attn",
    }.items():
        weights = {name.replace(new, old): one.clone() for name, one in weights.items()}
    save_file(weights, model / WEIGHTS)
    edit_json(model / "vae/config.json", lambda config: config.pop("scaling_factor"))
    latents(model=model)
    assert error(Cache("cache").get("a.png"), pipelines_latents("sd", vae, PIXELS)) < 1e-4


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def weights(edit):
    def apply(model):
        tensors = {name: one.clone() for name, one in load_file(model / WEIGHTS).items()}
        edit(tensors)
        save_file(tensors, model / WEIGHTS)

    return apply


def config(file="vae/config.json", **changes):
    return lambda model: edit_json(model / file, lambda content: content.update(changes))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (weights(lambda w: w.pop("encoder.conv_in.bias")), "randomly initialised"),
        (weights(lambda w: w.update({"encoder.conv_in.bias": torch.ones(3)})), "conv_in.bias"),
        (weights(lambda w: w.update(extra=torch.ones(1))), "nothing would use: 'extra'"),
        (lambda model: (model / WEIGHTS).write_text("version https://git-lfs.x"), "Git LFS"),
        (lambda model: (model / WEIGHTS).unlink(), "diffusion_pytorch_model.safetensors"),
        (lambda model: shutil.rmtree(model / "vae"), "neither vae/config.json"),
        (config(_class_name="AutoencoderDC"), "describes AutoencoderDC"),
        (config(in_channels=4), "only RGB"),
        (config(shift_factor=None), "FluxPipeline takes (z - shift_factor)"),
        (config(quantization_config={"quant_method": "torchao"}), "quantization_config"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(latents, pipeline, edit, message):
    edit(model := Path(shutil.copytree(pipeline("flux"), "edited")))
    assert message in latents(model=model, status=2).err


def test_the_pipeline_decides_the_normalisation(latents, pipeline):
    model = Path(shutil.copytree(pipeline("flux"), "edited"))
    config("model_index.json", _class_name="ChromaPipeline")(model)
    assert "stored as (z - shift_factor) * scaling_factor" in latents(model=model).err
    config("model_index.json", _class_name="StableDiffusionPipeline")(model)
    assert "normalisation: was 'shift', is now 'scale'" in latents(model=model, status=2).err
    assert "does not apply" in latents("--rebuild", model=model).err
    expected = pipelines_latents("sd", make_vae("flux"), PIXELS)
    assert error(Cache("cache").get("a.png"), expected) < 1e-4


def test_weights_replaced_after_planning_are_refused(latents, monkeypatch):
    model, load = save_pipeline(Path("moving"), "flux"), latent_model.load_vae

    def retrain(setup):
        save_pipeline(model, "flux", make_vae("flux", seed=1))
        return load(setup)

    monkeypatch.setattr(latent_model, "load_vae", retrain)
    assert "changed after this run was planned" in latents(model=model, status=1).err


@pytest.fixture
def planned(latents, monkeypatch):
    """A real run's setup, settings and rows."""

    def run(family):
        made, prepare = Mock(wraps=LatentModel.__init__), Mock(wraps=BatchEncoder.prepare)
        with monkeypatch.context() as patch:
            patch.setattr(LatentModel, "__init__", lambda *given: made(*given))
            patch.setattr(BatchEncoder, "prepare", lambda *given: prepare(*given))
            latents("--mirror", model=family)
        return *made.call_args.args[1:], prepare.call_args.args[1]

    return run


@pytest.mark.parametrize("family", ["flux2", "wan"])
def test_a_shard_never_waits_for_the_device(planned, monkeypatch, family):
    setup, settings, rows = planned(family)
    model = LatentModel(setup, settings.model_copy(update={"compute_dtype": "bfloat16"}))
    encoder, event = BatchEncoder(model), Mock()
    model._fast = fast_copy(model._plain.to(META))
    model._offset, model._scale = model._offset.to(META), model._scale.to(META)
    monkeypatch.setattr(torch.cuda, "Event", lambda blocking: event)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    with MetaAsGpu():
        model.device = model._scale.device
        results = encoder.encode(encoder.prepare(rows), lambda _: None)
    assert (event.record.call_count, event.synchronize.call_count) == (1, 0)
    assert [one["mean"].shape for one in results] == [Cache("cache").get("a.png").shape] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-4), ("bfloat16", 0.05)])
@pytest.mark.parametrize("family", ["flux", "flux2", "wan"])
def test_on_a_gpu(planned, family, dtype, limit):
    setup, settings, rows = planned(family)
    settings = settings.model_copy(update={"device": "cuda", "compute_dtype": dtype})
    encoder = BatchEncoder(LatentModel(setup, settings))
    with real_gpu_never_waiting():
        results = encoder.encode(encoder.prepare(rows), lambda _: None)
    for row, tensors in zip(rows, results, strict=True):
        assert error(tensors["mean"], Cache("cache").get(row.id)) < limit
        assert encoder.check(row, tensors).passed
    assert not encoder.check(rows[0], results[1]).passed
