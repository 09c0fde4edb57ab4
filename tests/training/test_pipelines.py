import json
import shutil
import weakref

import pytest
import torch

from tensorkiln import TrainingSet
from tensorkiln.compute.agreement import token_error
from tensorkiln.text.encoder import TextEncoder
from tensorkiln.vision.batches import BatchEncoder
from tests.latents.vaes import as_input, make_vae, pipelines_latents
from tests.training.conftest import add
from tests.training.pipelines import NAMES, encode_prompts, loss, make_denoiser
from tests.vision.helpers import picture
from tests.vision.test_features import make_encoder, own_output

CAPTIONS = {"fox": "a red fox", "sea": "a lighthouse on a cliff, gulls overhead, " * 3}


def assert_close(ours, theirs, limit):
    assert ours.keys() >= theirs.keys()
    for key, expected in theirs.items():
        for one, other in zip(ours[key], expected, strict=True):
            assert token_error(one, other) < limit, key


@pytest.mark.parametrize("name", NAMES)
def test_a_batch_and_its_loss_are_those_of_the_raw_files(prepare, whole, name):
    for seed, (id, caption) in enumerate(CAPTIONS.items()):
        add(f"{id}.png", caption, seed)
    run = prepare("--store-dtype", "float32", name=name)
    assert "warning" not in run.err.replace("warning: Prompts longer", "")
    samples, vae, pipeline = TrainingSet("set"), make_vae(name), whole(name)[0]
    [batch] = samples.loader(2, shuffle=False, sample_latents=False)
    raw = encode_prompts(name, pipeline, CAPTIONS.values())
    latents = [pipelines_latents(name, vae, as_input([picture(64, 64, seed)])) for seed in (0, 1)]
    raw["latents"] = torch.stack(latents)
    if name == "sdxl":
        raw["add_time_ids"] = torch.tensor([[64.0, 64, 0, 0, 64, 64]] * 2)
    assert batch.keys() - raw.keys() == {"ids", "captions", "mirrored"}
    assert (batch["ids"], batch["captions"]) == (list(CAPTIONS), list(CAPTIONS.values()))
    assert_close(batch, raw, 1e-3)
    longest = {
        key: one if key == "text_ids" and name == "flux" else one[1] for key, one in raw.items()
    }
    torch.testing.assert_close(samples["sea"], longest, atol=1e-3, rtol=1e-3)

    model = make_denoiser(name)
    expected = loss(name, model, raw)
    assert torch.allclose(loss(name, model, batch), expected, rtol=1e-5)
    mixed_up = batch | encode_prompts(name, pipeline, reversed(CAPTIONS.values()))
    assert not torch.allclose(loss(name, model, mixed_up), expected, rtol=1e-5)

    [dropped] = samples.loader(2, caption_dropout=1)
    empty = {k: v for k, v in encode_prompts(name, pipeline, ["", ""]).items() if v is not None}
    assert_close(dropped, empty, 1e-3)


@pytest.mark.parametrize(("dtype", "limit"), [("bfloat16", 0.005), ("int8", 0.02)])
def test_sd3_without_t5_and_with_another_length(prepare, whole, dtype, limit):
    pipeline, folder = whole("sd3")
    shutil.copytree(folder, "light", ignore=shutil.ignore_patterns("*_3"))
    index = json.loads((folder / "model_index.json").read_text()) | {"text_encoder_3": [None, None]}
    make_denoiser("sd3").save_pretrained("light/transformer")
    (folder.cwd() / "light/model_index.json").write_text(json.dumps(index))
    add("fox.png", "a red fox")
    prepare("--pipeline", "light", "--max-sequence-length", 10, "--store-dtype", dtype)
    states = TrainingSet("set")["fox"]["prompt_embeds"]
    expected = encode_prompts("sd3", pipeline, ["a red fox"])["prompt_embeds"][0, :77]
    assert states.shape == (87, 80)
    assert token_error(states[:77], expected) < limit
    assert not states[77:].any()


def test_sdxl_is_told_the_size_and_the_crop(prepare):
    add("a.png", "wide", size=(174, 96))
    prepare("--mirror", name="sdxl")
    loader = TrainingSet("set").loader(1)
    batches = [batch for _ in range(8) for batch in loader]
    found = {bool(batch["mirrored"]): batch["add_time_ids"].tolist() for batch in batches}
    assert found == {False: [[96, 174, 0, 3, 48, 80]], True: [[96, 174, 0, 4, 48, 80]]}


def test_features_and_one_model_at_a_time(prepare, monkeypatch):
    add("a.png", "a fox")
    encoder, loaded = make_encoder("dinov2"), []
    for kind in (BatchEncoder, TextEncoder):

        def load(self, *arguments, own=kind.__init__, **options):
            assert not any(earlier() for earlier in loaded)
            own(self, *arguments, **options)
            loaded.append(weakref.ref(getattr(self, "_model", None) or self.reference.model))

        monkeypatch.setattr(kind, "__init__", load)
    prepare("--features", "model", name="sdxl")
    assert len(loaded) == 4
    expected = own_output(*encoder, "a.png").last_hidden_state[0]
    assert token_error(TrainingSet("set")["a"]["features"], expected) < 0.005


def test_other_pipelines_are_refused(prepare, whole, tmp_path):
    add("a.png", "a fox")
    assert "no model_index.json" in prepare("--pipeline", whole("sd")[1] / "vae", status=2).err
    (tmp_path / "model_index.json").write_text('{"_class_name": "SanaPipeline"}')
    assert "is a SanaPipeline" in prepare("--pipeline", tmp_path, status=2).err
