"""The recorder on real models, against what their own libraries say of the same layers."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tensorkiln import KilnError, ProbeDataset, Recorder

EXAMPLE = Path(__file__).parents[2] / "examples/linear_probe.py"
SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture
def dataset_of(probe, cli):
    def build(folder):
        assert cli("probe", "--recorded", folder, "--out", "out").err == ""
        return ProbeDataset("out")

    return build


@pytest.mark.hub
def test_smollm2_reading_and_generating(dataset_of):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    layers = {"low": model.model.layers[1], "high": model.model.layers[14]}
    recorder, wanted = Recorder("read", layers), []
    for prompt_id, text in enumerate(["a red fox", "an owl in the old oak tree"]):
        tokens = tokenizer(text, return_tensors="pt")
        with recorder.prompt(prompt_id, text):
            logits = model(**tokens).logits
        plain = model(**tokens, output_hidden_states=True)
        assert logits.equal(plain.logits)
        wanted.append(plain.hidden_states)
    for item, states in zip(dataset_of("read"), wanted, strict=True):
        assert item["features"]["low"][0].equal(states[2].half())
        assert item["features"]["high"][0].equal(states[15].half())
        assert not item["features"]["high"][0].equal(states[14].half())

    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True}
    with Recorder("written", layers, call="each", last_tokens=1).prompt(0):
        written = model.generate(**tokens, **options)
    plain = model.generate(**tokens, **options, output_hidden_states=True)
    assert written.sequences.equal(plain.sequences)
    by_step = torch.stack([states[15][0, -1:] for states in plain.hidden_states])
    assert dataset_of("written")[0]["features"]["high"][0].equal(by_step.half())


def test_a_video_transformer_through_its_pipeline_with_guidance(dataset_of):
    from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel

    torch.manual_seed(0)
    model = WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, text_dim=8, ffn_dim=32, num_layers=2
    )
    pipeline = WanPipeline(
        None, None, None, scheduler=FlowMatchEulerDiscreteScheduler(shift=3), transformer=model
    )
    text, noise = torch.randn(1, 5, 8), torch.randn(1, 16, 3, 8, 12)

    def generate(callback):
        sizes = {"height": 64, "width": 96, "num_frames": 9, "num_inference_steps": 3}
        given = {"prompt_embeds": text, "negative_prompt_embeds": -text, "latents": noise}
        return pipeline(**sizes, **given, output_type="latent", callback_on_step_end=callback)[0]

    layers = {"first": model.blocks[0], "velocity": model.proj_out}
    recorder = Recorder("unsaid", layers)
    with pytest.raises(KilnError, match="Under guidance"), recorder.prompt(0):
        generate(recorder.on_step_end)
    recorder = Recorder("wan", layers, call=0, grid=(3, 4, 6), max_tokens=18)
    with recorder.prompt(0, "a fox"):
        video = generate(recorder.on_step_end)
    latents = [noise]
    assert video.equal(generate(lambda _, __, ___, now: latents.append(now["latents"]) or {}))

    [item] = dataset_of("wan")
    assert item["features"]["first"].shape == (1, 3, 18, 24)
    assert item["timesteps"].tolist() == pipeline.scheduler.timesteps.tolist()
    for step, timestep in enumerate(pipeline.scheduler.timesteps):
        # The last projection's tokens are the model's prediction, one 2 x 2 patch each.
        for prompt, is_kept in [(text, True), (-text, False)]:
            [prediction] = model(latents[step], timestep[None], prompt).sample.detach()
            patches = [
                prediction[:, frame, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2]
                for frame, row, column in item["coords"]
            ]
            wanted = torch.stack(patches).permute(0, 2, 3, 1).flatten(1).half()
            found = item["features"]["velocity"][0, step]
            assert torch.allclose(found, wanted, atol=2e-3) == is_kept


@pytest.mark.hub
def test_the_example_finds_what_deep_layers_know_and_its_control_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path), "--prompts=60"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    results = json.loads((tmp_path / "accuracy.json").read_text())
    assert len(results) == 31
    assert results["layer 28"]["probe"] > 0.8 > results["embeddings"]["probe"]
    assert all(0.35 < one["control"] < 0.65 for one in results.values())
    assert (tmp_path / "accuracy.png").read_bytes().startswith(b"\x89PNG")
