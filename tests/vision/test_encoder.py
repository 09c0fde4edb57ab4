import json
import shutil

import pytest
import torch
from torch.nn.functional import cosine_similarity

from tensorkiln import MingImageEncoder
from tensorkiln.core.errors import InputError
from tensorkiln.core.hub import ModelSource, find_model
from tensorkiln.vision.ming.architecture import read_architecture
from tensorkiln.vision.ming.checkpoint import digest_weights, find_tensors
from tensorkiln.vision.ming.plain import PlainPass
from tests.vision.helpers import CLIPS, EXPECTED, IMAGES, MODEL, cut, edited_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def joined(names, part):
    return torch.cat([EXPECTED[f"{name}/{part}"] for name in names])


PATCHES, GRID, EMBEDS = (joined(IMAGES, part) for part in ("pixel_values", "grid_thw", "embeds"))


def error_of(encoder, patches=PATCHES, grid=GRID):
    return (encoder(patches, grid)["image_embeds"].float().cpu() - EMBEDS).abs().max()


def digest(folder):
    model = find_model(str(folder))
    return digest_weights(find_tensors(model, read_architecture(model)))


@pytest.fixture(scope="module")
def encoder():
    return MingImageEncoder(MODEL, device="cpu", dtype="float32")


@pytest.mark.parametrize("device", DEVICES)
def test_both_pairs_match_the_original(device):
    encoder = MingImageEncoder(str(MODEL), device=device, dtype=torch.float32)
    result = encoder(PATCHES, GRID, joined(CLIPS, "pixel_values"), joined(CLIPS, "grid_thw"))
    assert len(result) == 6
    for kind, names, counts in (("image", IMAGES, [12, 6, 8]), ("video", CLIPS, [12, 12])):
        assert result[f"{kind}_embeds"].device.type == device
        assert (result[f"{kind}_embeds"].cpu() - joined(names, "embeds")).abs().max() < 1e-5
        assert torch.equal(result[f"{kind}_grid_thw"].cpu(), joined(names, "grid_thw"))
        assert result[f"{kind}_token_counts"].tolist() == counts


@pytest.mark.parametrize("device", DEVICES)
def test_half_precision_is_within_its_tolerance(device):
    assert error_of(MingImageEncoder(MODEL, device, "fp16")) < 5e-3
    embeds = MingImageEncoder(MODEL, device, "bfloat16")(PATCHES, GRID)["image_embeds"]
    assert embeds.dtype == torch.bfloat16
    assert cosine_similarity(embeds.float().cpu(), EMBEDS).min() > 0.998


@pytest.mark.parametrize("device", DEVICES)
def test_the_plain_pass_matches_the_original_too(device):
    plain = PlainPass(MingImageEncoder(MODEL, device, "float32"))
    for name in IMAGES + CLIPS:
        (grid,) = EXPECTED[f"{name}/grid_thw"].tolist()
        embeds = plain(EXPECTED[f"{name}/pixel_values"], grid).cpu()
        assert (embeds - EXPECTED[f"{name}/embeds"]).abs().max() < 1e-5


def test_making_the_plain_pass_leaves_the_encoder_as_it_was():
    encoder = MingImageEncoder(MODEL, "cpu", "bfloat16")
    PlainPass(encoder)
    assert {weight.dtype for weight in encoder.parameters()} == {torch.bfloat16}


def test_the_tolerance_catches_wrong_controls(encoder, tmp_path):
    assert error_of(encoder, PATCHES.unflatten(1, (3, -1)).flip(1).flatten(1)) > 0.01
    assert error_of(encoder, grid=torch.tensor([[1, 4, 26]])) > 0.01
    config = json.loads((MODEL / "config.json").read_text())
    config["vision_config"]["hidden_act"] = "gelu"
    (shutil.copytree(MODEL, tmp_path / "m") / "config.json").write_text(json.dumps(config))
    assert 1e-5 < error_of(MingImageEncoder(tmp_path / "m", "cpu", "float32")) < 1e-2


def test_only_the_given_pair_is_returned_and_the_input_is_left_alone(encoder):
    patches = PATCHES.clone()
    result = encoder(pixel_values_videos=patches, video_grid_thw=GRID)
    assert set(result) == {"video_embeds", "video_grid_thw", "video_token_counts"}
    assert torch.equal(patches, PATCHES)
    assert encoder() == {}
    assert encoder(PATCHES[:0], GRID[:0])["image_embeds"].shape == (0, 96)


def test_it_works_inside_a_training_step(encoder):
    with torch.autocast("cpu", torch.bfloat16):
        embeds = encoder(PATCHES, GRID)["image_embeds"]
    assert cosine_similarity(embeds, EMBEDS).min() > 0.998
    head = torch.nn.Linear(96, 1)
    head(embeds).sum().backward()
    assert head.weight.grad.any()
    with torch.inference_mode():
        assert error_of(encoder) < 1e-5


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"pixel_values": PATCHES}, "go together"),
        ({"video_grid_thw": GRID}, "go together"),
        ({"pixel_values": PATCHES[4:], "image_grid_thw": GRID}, r"\[104, 1536\], not \[100"),
        ({"pixel_values": PATCHES[:, :768], "image_grid_thw": GRID}, "1536"),
        ({"pixel_values": PATCHES, "image_grid_thw": torch.tensor([[1, 8, 13]])}, "multiples of 2"),
        ({"pixel_values": PATCHES, "image_grid_thw": torch.tensor([[1, -4, -26]])}, "positive"),
        ({"pixel_values": PATCHES, "image_grid_thw": GRID[0]}, "items, 3"),
        ({"pixel_values": PATCHES.byte(), "image_grid_thw": GRID}, "floats"),
    ],
)
def test_bad_inputs_are_refused(encoder, inputs, message):
    with pytest.raises(InputError, match=message):
        encoder(**inputs)


@pytest.mark.parametrize(
    "options",
    [{"dtype": "int8"}, {"dtype": torch.int8}, {"device": "gpu"}, {"tp_rank": 1}, {"tp_size": 3}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        MingImageEncoder(MODEL, **options)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.pop("linear_proj.2.bias"), "linear_proj.2.bias is missing"),
        (lambda weights: weights.update({"vision.extra": torch.ones(1)}), "vision.extra .*unknown"),
        (
            lambda weights: weights.update({"vision.merger.norm.bias": torch.ones(3)}),
            r"has shape \[3\], not \[64\]",
        ),
        (lambda weights: weights.update({"vision.merger.ln_q.bias": torch.ones(64)}), "repeats"),
        (
            lambda weights: weights.update({"linear_proj.0.bias": torch.ones(96).char()}),
            "quantised",
        ),
    ],
)
def test_bad_weights_are_refused(tmp_path, edit, message):
    with pytest.raises(InputError, match=message):
        MingImageEncoder(edited_model(tmp_path, edit))


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model-00002-of-00002.safetensors", cut),
        ("model-00002-of-00002.safetensors", lambda path: path.unlink()),
        ("model.safetensors.index.json", cut),
        ("config.json", lambda path: path.write_text("{}")),
        ("config.json", lambda path: path.write_text(path.read_text().replace(": 4,", ": -4,"))),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, damage):
    damage(shutil.copytree(MODEL, tmp_path / "model") / file)
    with pytest.raises(InputError, match=file):
        MingImageEncoder(tmp_path / "model")


def test_other_spellings_are_the_same_weights(tmp_path):
    spellings = {
        "attn.qkv": "attn.qkv_proj",
        "attn.proj": "attn.out_proj",
        "merger.norm": "merger.ln_q",
        "merger.linear_fc1": "merger.mlp.0",
        "merger.linear_fc2": "merger.mlp.2",
        "deepstack_merger_list": "merger_list",
        "linear_proj.": "linear_proj.proj.",
    }

    def respell(weights):
        for ours, other in spellings.items():
            for key in [key for key in weights if ours in key]:
                weights[key.replace(ours, other)] = weights.pop(key)

    folder = edited_model(tmp_path, respell)
    assert error_of(MingImageEncoder(folder, "cpu", "float32")) < 1e-5
    assert digest(folder) == digest(MODEL)


@pytest.mark.parametrize(
    ("key", "counts"),
    [
        ("vision.blocks.3.norm2.bias", True),
        ("linear_proj.2.weight", True),
        ("vision.deepstack_merger_list.0.norm.bias", False),
        ("linear_proj_audio.0.weight", False),
        ("model.lm_head.weight", False),
    ],
)
def test_only_weights_that_reach_the_embeds_count(tmp_path, encoder, key, counts):
    folder = edited_model(tmp_path, lambda weights: weights[key].view(-1)[-1:].add_(1))
    assert (digest(folder) != digest(MODEL)) == counts
    assert (key in encoder.state_dict()) == counts


def test_the_hub_is_asked_only_for_files_with_vision_weights(tmp_path, monkeypatch):
    index = shutil.copytree(MODEL, tmp_path / "hub") / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"]
    for key in weight_map:
        if "deepstack" in key or key.startswith(("model.", "linear_proj_audio.")):
            weight_map[key] = "hundreds-of-gigabytes.safetensors"
    index.write_text(json.dumps({"weight_map": weight_map}))
    asked = set()

    def download(name, file, revision):
        asked.add(file)
        return str(index.parent / file)

    listed = [index.name, *set(weight_map.values())]
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.HfApi.list_repo_files", lambda *_, **__: listed)
    encoder = MingImageEncoder(ModelSource("team/ming", commit="0" * 40), "cpu", "float32")
    assert error_of(encoder) < 1e-5
    shards = {path.name for path in MODEL.glob("*.safetensors")}
    assert asked == {"config.json", index.name, *shards}


def test_a_checkpoint_in_one_file_needs_no_index(tmp_path):
    folder = edited_model(tmp_path, lambda weights: None)
    (folder / "model.safetensors.index.json").unlink()
    (folder / "all.safetensors").rename(folder / "model.safetensors")
    assert digest(folder) == digest(MODEL)
