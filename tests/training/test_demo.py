import diffusers
import torch

from tensorkiln import TrainingSet
from tensorkiln.training.demo import write_photos, write_random_flux
from tests.tiny import error


def test_the_demos_pipeline_loads_in_diffusers_and_its_set_has_the_same_states(prepare, tmp_path):
    write_photos(tmp_path / "photos")
    write_random_flux(tmp_path / "flux")
    assert prepare("--pipeline", "flux", "--store-dtype", "float32").json["samples"] == 12

    pipeline = diffusers.FluxPipeline.from_pretrained(tmp_path / "flux")
    with torch.no_grad():
        states, pooled, _ = pipeline.encode_prompt("a white square in a wide picture")
    right, other = (TrainingSet("set")[id] for id in ("square-wide", "square-tall"))
    for name, expected in {"prompt_embeds": states[0], "pooled_prompt_embeds": pooled[0]}.items():
        assert error(right[name], expected) < 1e-4 < error(other[name], expected)
