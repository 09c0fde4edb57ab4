import json
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from tensorkiln import Cache
from tensorkiln.compute.agreement import token_error
from tensorkiln.vision.features.model import FeatureModel
from tests.vision.helpers import MODEL, grey_frames, picture, write_video

LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT = LAYERS | {"intermediate_size": 64, "image_size": 32, "patch_size": 8}
BOTH = {"vision_config": VIT, "text_config": LAYERS | {"intermediate_size": 64, "vocab_size": 99}}
SQUARE = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 32}, "crop_size": 32}
UNCROPPED = {"size": {"shortest_edge": 32}, "do_center_crop": False}
NAFLEX = {"vision_config": LAYERS | {"intermediate_size": 64, "patch_size": 8, "num_patches": 16}}
CONVOLUTIONS = {"hidden_sizes": [8, 16], "depths": [1, 1], "embedding_size": 8}
MODELS = {
    "dinov2": ("Dinov2Model", LAYERS | {"image_size": 32, "patch_size": 8}, "Bit", CROPPED),
    "any-size": ("Dinov2Model", LAYERS | {"image_size": 32, "patch_size": 8}, "Bit", UNCROPPED),
    "clip": ("CLIPModel", BOTH, "CLIP", CROPPED),
    "clip-tower": ("CLIPVisionModelWithProjection", VIT, "CLIP", CROPPED),
    "siglip": ("SiglipModel", BOTH, "Siglip", SQUARE),
    "siglip2": ("Siglip2Model", BOTH | NAFLEX, "Siglip2", {"patch_size": 8, "max_num_patches": 16}),
    "classifier": ("ViTForImageClassification", VIT, "ViT", SQUARE),
    "resnet": ("ResNetModel", CONVOLUTIONS, "Bit", UNCROPPED),
    "swin": (
        "SwinModel",
        {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
        "ViT",
        SQUARE,
    ),
    "mae": ("ViTMAEModel", VIT, "ViT", SQUARE),
}
IDS = ("a.png", "b.jpg", "c.png")


def make_encoder(name, folder="model"):
    torch.manual_seed(0)
    model, config, processor, options = MODELS[name]
    model = getattr(transformers, model)
    model = model(model.config_class(**config)).eval()
    processor = getattr(transformers, f"{processor}ImageProcessorPil")(**options)
    for part in (model, processor):
        part.save_pretrained(folder)
    return model, processor


@torch.no_grad()
def own_output(model, processor, id):
    inputs = processor(Image.open(f"photos/{id}"), return_tensors="pt")
    if isinstance(model, transformers.Siglip2Model):
        return model.get_image_features(**inputs, output_hidden_states=True)
    return getattr(model, "vision_model", model.base_model)(**inputs, output_hidden_states=True)


@pytest.fixture
def embed(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for seed, (id, size) in enumerate(zip(IDS, [(90, 60), (90, 60), (50, 120)], strict=True)):
        picture(*size, seed).save(f"photos/{id}")

    def run(*flags, model="model", out="cache", dtype="float32", status=0):
        paths = "--model", model, "--media", "photos", "--out", out, "--compute-dtype", dtype
        return cli("embed-media", *paths, *flags, "--json", status=status)

    return run


def assert_stores(expected, out="cache"):
    cache = Cache(out)
    for id in IDS:
        assert token_error(cache.get(id), expected(id)[0]) < 0.005
    assert token_error(cache.get(IDS[0]), expected(IDS[1])[0]) > 0.01


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"mae"}))
def test_an_encoder_with_its_own_processor(embed, name):
    encoder = make_encoder(name)
    assert embed().json["checked"] == 1
    assert_stores(lambda id: own_output(*encoder, id).last_hidden_state)
    if name == "classifier":
        assert (
            "no weights for a pooled output" in embed("--output", "pooled", out="b", status=2).err
        )
    else:
        embed("--output", "pooled", out="b")
        assert_stores(lambda id: own_output(*encoder, id).pooler_output.flatten(1), "b")


def test_layers_side_by_side(embed):
    encoder = make_encoder("clip")
    assert "has 3 hidden states" in embed("--layer", 3, status=2).err
    assert "text_model" in embed("--layer", 1, -1).err
    assert_stores(lambda id: torch.cat(own_output(*encoder, id).hidden_states[1:], -1))
    assert "layer: was [1, -1]" in embed(status=2).err


def test_a_masked_autoencoder_sees_every_patch_in_order(embed):
    model, processor = make_encoder("mae")
    embed()
    unmasked = transformers.ViTModel(transformers.ViTConfig(**VIT), add_pooling_layer=False).eval()
    unmasked.load_state_dict(model.state_dict())
    assert_stores(lambda id: own_output(unmasked, processor, id).last_hidden_state)


def test_the_processor_belongs_to_the_identity(embed):
    make_encoder("siglip")
    embed()
    path = Path("model/preprocessor_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"image_mean": [0, 0, 0]}))
    assert "--rebuild" in embed(status=2).err


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_check_catches_a_wrong_batch(embed, monkeypatch, dtype, device):
    make_encoder("dinov2")
    encode = FeatureModel.encode
    with monkeypatch.context() as patch:
        patch.setattr(
            FeatureModel, "encode", lambda m, b: encode(m, {k: v.flip(1) for k, v in b.items()})
        )
        said = embed("--device", device, dtype=dtype, status=1).err
    assert "agrees_with_plain_pass: FAILED" in said
    embed("--device", device, dtype=dtype)


def test_what_does_not_apply_is_named(embed, tiny_model):
    make_encoder("classifier")
    write_video("photos/clip.mp4", grey_frames(2))
    said = embed("--max-pixels", 4096, "--on-error", "skip").err
    for part in ("--max-pixels is not used", "takes only images", "classifier"):
        assert part in said
    assert "Leave out --layer" in embed("--layer", 1, model=MODEL, out="b", status=2).err
    assert "no preprocessor_config.json" in embed(model=tiny_model(), out="b", status=2).err
    Path("model/config.json").write_bytes((tiny_model() / "config.json").read_bytes())
    assert "not an image encoder" in embed(out="b", status=2).err


@pytest.mark.hub
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/siglip-base-patch16-224"])
def test_real_encoders(embed, name):
    embed(model=name)
    model = transformers.AutoModel.from_pretrained(name)
    processor = AutoImageProcessor.from_pretrained(name)
    assert_stores(lambda id: own_output(model, processor, id).last_hidden_state)
