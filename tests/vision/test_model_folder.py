"""What in a model's folder bears on the embeds is followed, refused by name, or named unused."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import Qwen2VLImageProcessorPil, Qwen3VLVisionConfig

from tensorkiln import Cache, MingImageEncoder
from tensorkiln.core.errors import KilnError
from tensorkiln.vision.ming import encoder as encoder_module
from tests.vision.helpers import EXPECTED, MEDIA_FILES, MODEL, edited_model

INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"
PROCESSOR = "preprocessor_config.json"
QKV = "vision.blocks.0.attn.qkv"
RIGHT = EXPECTED["large.png/embeds"]


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(MODEL, tmp_path / "model")


@pytest.fixture
def embed(cli, model, tmp_path):
    def run(*flags, status=0):
        paths = ("--model", model, "--media", MEDIA_FILES / "large.png", "--out", tmp_path / "out")
        exact = ("--store-dtype", "float32", "--compute-dtype", "float32")
        return cli("embed-media", *paths, *exact, *flags, status=status).err

    return run


@pytest.fixture
def refusal(embed):
    return lambda: embed("--dry-run", status=2)


@pytest.fixture
def error_against(tmp_path):
    return lambda expected: (Cache(tmp_path / "out").get("large.png") - expected).abs().max()


def change(path, changes, section=None):
    config = json.loads(path.read_text())
    (config[section] if section else config).update(changes)
    path.write_text(json.dumps(config))


def single_file(model, name, edit=len):
    edited = edited_model(model.with_name("edited"), edit)
    shutil.move(edited / "all.safetensors", model / name)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "qwen2_5_vit", "patch_size": 14}, "qwen2_5_vit, Ming's older one"),
        ({"model_type": None, "fullatt_block_indexes": [1]}, "qwen2_5_vit, Ming's older one"),
        ({"model_type": "siglip_vision_model"}, "siglip_vision_model"),
        ({"rope_theta": 500}, "rope_theta is 500"),
        ({"rope_parameters": {"rope_theta": 500}}, "rope_theta is 500"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_type is 'yarn'"),
        ({"layer_norm_eps": 1e-5}, "layer_norm_eps"),
        ({"disable_merger_proj": True}, "disable_merger_proj"),
        ({"num_attention_heads": 2}, "num_attention_heads is 2, and num_heads is 4"),
    ],
)
def test_another_tower_is_refused_with_the_one_that_is_supported(model, refusal, changes, words):
    change(model / "config.json", changes, "vision_config")
    error = refusal()
    assert words in error
    assert "Ming-flash-omni-2.0" in error


def test_a_config_as_transformers_writes_it_is_followed_without_a_word(model, embed, error_against):
    settings = json.loads((model / "config.json").read_text())["vision_config"]
    written = Qwen3VLVisionConfig(**settings).to_dict()
    written |= {"num_heads": None, "num_attention_heads": 4}
    change(model / "config.json", {"vision_config": written})
    change(model / "config.json", {"quantization_config": {"modules_to_not_convert": ["vision"]}})
    processor = Qwen2VLImageProcessorPil(**json.loads((model / PROCESSOR).read_text()))
    (model / PROCESSOR).write_text(processor.to_json_string())
    assert "warning" not in embed()
    assert error_against(RIGHT) < 1e-5


def test_what_is_not_used_is_named(model, embed, error_against, caplog):
    change(model / "config.json", {"window_size": 112}, "vision_config")
    change(model / PROCESSOR, {"merge_size": "2", "max_pixels": "16384"})
    change(model / PROCESSOR, {"do_center_crop": True, "size": {"height": 64, "width": 64}})
    (model / "video_preprocessor_config.json").write_text("{}")
    (model / "model.fp16.safetensors").touch()
    error = embed()
    for name in ("window_size", "do_center_crop", "  size in", "video_prepro", "model.fp16"):
        assert error.count(name) == 1
    assert error_against(RIGHT) < 1e-5
    caplog.clear()
    MingImageEncoder(model)
    assert "vision_config.window_size" in caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        {"do_normalize": False},
        {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 70]},
        {"rescale_factor": 1 / 127.5},
        {"image_mean": 0.5, "image_std": 0.25},
        {
            "min_pixels": None,
            "max_pixels": None,
            "size": {"shortest_edge": 1024, "longest_edge": 8192},
        },
    ],
    ids=lambda changes: list(changes)[-1],
)
@pytest.mark.parametrize("nested", [False, True])
def test_the_processors_settings_are_followed(model, embed, error_against, changes, nested):
    settings = json.loads((model / PROCESSOR).read_text()) | changes
    file, content = PROCESSOR, settings
    if nested:
        file, content = "processor_config.json", {"image_processor": settings}
    (model / file).write_text(json.dumps(content))
    inputs = Qwen2VLImageProcessorPil.from_pretrained(model)(
        Image.open(MEDIA_FILES / "large.png"), return_tensors="pt"
    )
    expected = MingImageEncoder(MODEL, "cpu", "float32")(**inputs)["image_embeds"]
    assert expected.shape != RIGHT.shape or (expected - RIGHT).abs().max() > 1e-2
    assert ("comes first" in embed()) == nested
    assert error_against(expected) < 1e-5


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("resample", 2),
        ("do_resize", False),
        ("patch_size", 14),
        ("merge_size", 1),
        ("temporal_patch_size", 1),
        ("rescale_factor", 0),
        ("image_std", [1, 1]),
        ("image_mean", [float("nan"), 0, 0]),
        ("image_std", [float("inf"), 1, 1]),
    ],
)
def test_a_processor_that_cannot_be_followed_is_refused(model, refusal, key, value):
    change(model / PROCESSOR, {key: value})
    assert f"\n  {key}" in refusal()


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({f"{QKV}.weight": torch.ones(192, 64).to(torch.float8_e4m3fn)}, "quantised"),
        ({f"{QKV}.weight_scale_inv": torch.ones(1)}, "quantised"),
        ({f"{QKV}.lora_A.weight": torch.ones(2, 64)}, "unknown"),
        ({f"base_model.model.{QKV}.lora_A.weight": torch.ones(2, 64)}, "unknown"),
        ({"vision.blocks.4.norm1.weight": torch.ones(64)}, "unknown"),
        ({f"{QKV}.weight": torch.zeros(192, 64)}, "all zeros"),
    ],
)
def test_a_weight_that_cannot_be_used_is_refused_by_name(model, refusal, extra, words):
    edited_model(model, lambda weights: weights.update(extra))
    error = refusal()
    assert words in error
    assert next(iter(extra)) in error


def test_an_adapter_is_refused_if_it_touches_the_tower(model, embed, refusal):
    (model / "adapter_config.json").write_text("{}")
    assert "merge_and_unload" in refusal()
    for part, run in ((QKV, refusal), ("model.layers.0.attention.dense", embed)):
        weights = {f"base_model.model.{part}.lora_A.weight": torch.ones(2, 64)}
        save_file(weights, model / "adapter_model.safetensors")
        assert ("merge_and_unload" in run()) == (part == QKV)


@pytest.mark.parametrize(
    "name",
    [
        "model.fp16.safetensors",
        "model.safetensors.index.fp16.json",
        "model.safetensors.fp16.index.json",
    ],
)
def test_the_only_variant_is_used(model, embed, refusal, error_against, name):
    (model / INDEX).rename(model / name)
    if name.endswith("safetensors"):
        single_file(model, name)
    embed()
    assert error_against(RIGHT) < 1e-5
    single_file(model, "model.bf16.safetensors")
    assert f"'model.bf16.safetensors', '{name}'" in refusal()


def test_a_single_file_comes_before_stale_shards_as_in_transformers(model, embed, error_against):
    edited_model(model, lambda weights: weights["linear_proj.2.bias"].add_(1))
    single_file(model, "model.safetensors")
    assert f"{INDEX}, since model.safetensors comes first" in embed()
    assert error_against(RIGHT) < 1e-5


def test_weights_in_another_format_are_named(model, refusal):
    (model / INDEX).unlink()
    for shard in model.glob("*.safetensors"):
        shard.unlink()
    (model / "pytorch_model.bin").touch()
    assert "only 'pytorch_model.bin'" in refusal()


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: path.write_text("version https://git-lfs.github.com/"), "git lfs pull"),
        (lambda path: path.write_text("<!DOCTYPE html>"), "a web page"),
        (lambda path: path.write_bytes(b"GGUF\3\0\0\0"), "a GGUF file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:-99_999] + bytes(99_999)), "all zeros"),
    ],
)
def test_a_file_that_is_not_what_its_name_says_is_called_what_it_is(model, refusal, write, words):
    write(model / SHARD)
    error = refusal()
    assert SHARD in error
    assert words in error


OVERWRITE_WHILE_LOADING = """
import contextlib, os, sys
from tensorkiln.cli.main import main
from tensorkiln.vision.ming import encoder

@contextlib.contextmanager
def open_and_empty(path, *arguments, open=encoder.safe_open, **options):
    with open(path, *arguments, **options) as file:
        os.truncate(path, 0)
        yield file

encoder.safe_open = open_and_empty
sys.exit(main(sys.argv[1:]))
"""


def test_a_file_emptied_while_it_is_loaded_gives_a_message(model, tmp_path):
    flags = ["--model", model, "--media", MEDIA_FILES / "small.png", "--out", tmp_path / "out"]
    command = [sys.executable, "-c", OVERWRITE_WHILE_LOADING, "embed-media", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert ".safetensors changed" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_file_rewritten_in_place_while_it_is_loaded_is_refused(model, monkeypatch):
    def rewrite(*arguments, open=encoder_module.safe_open, **options):
        with (model / SHARD).open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(np.float32(1).tobytes())
        return open(*arguments, **options)

    monkeypatch.setattr(encoder_module, "safe_open", rewrite)
    with pytest.raises(KilnError, match=f"{SHARD} changed"):
        MingImageEncoder(model)


def test_a_loaded_encoder_no_longer_needs_its_files(model):
    encoder = MingImageEncoder(model, "cpu", "float32")
    for shard in model.glob("*.safetensors"):
        os.truncate(shard, 0)
    result = encoder(EXPECTED["large.png/pixel_values"], EXPECTED["large.png/grid_thw"])
    assert (result["image_embeds"] - RIGHT).abs().max() < 1e-5
