"""In half precision, a fast pass is held to the noise that the plain pass shows on that model."""

import pytest
import torch
import transformers

from tensorkiln.compute.agreement import Expected
from tensorkiln.compute.twins import in_float32
from tensorkiln.text import reference
from tests.text.test_paths import spoil_batches
from tests.tiny import FAMILIES, error

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HALF = ["--compute-dtype", "bfloat16"]
FOX = {"fox": "a red fox, running through deep snow at dawn"}


@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_the_float32_twin_equals_the_model_in_float32_and_holds_no_copy(tiny_model, family):
    model = transformers.AutoModel.from_pretrained(tiny_model(family), dtype=torch.bfloat16)
    model = model.encoder if model.config.is_encoder_decoder else model
    ids, twin = torch.arange(5, 45)[None], in_float32(model)
    assert {one.data_ptr() for one in twin.parameters()} == {
        one.data_ptr() for one in model.parameters()
    }
    found, rounded = twin(input_ids=ids)[0], model(input_ids=ids)[0]
    exact = model.float()(input_ids=ids)[0]
    assert error(found, exact) < 0.3 * error(rounded, exact)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_draw_of_the_noise_is_another_of_the_same_size(embed, tiny_model, monkeypatch, family):
    errors = []

    def expected(exact, limit, rounded):
        errors.append([error(rounded(draw), exact) for draw in range(3)])
        return Expected(exact, limit, rounded)

    monkeypatch.setattr(reference, "Expected", expected)
    embed(FOX, *HALF, model=tiny_model(family))
    longest = max(errors)
    assert len(set(longest)) == 3
    assert max(longest) < 4 * min(longest)


def moved(exact, by, seed):
    """Each token by its own share, in a random direction."""
    noise = torch.randn(exact.shape, generator=torch.Generator().manual_seed(seed))
    return exact + noise / noise.norm(dim=-1, keepdim=True) * exact.norm(dim=-1, keepdim=True) * by


def test_noisy_pads_do_not_excuse_the_same_error_everywhere():
    exact, noise = torch.ones(20, 64), torch.full((20, 1), 0.01)
    noise[-2:] = 0.084
    expected = Expected(exact, 0.005, lambda draw: moved(exact, noise, draw))
    assert expected.deviation(moved(exact, noise, 99)).ratio < 1
    assert expected.deviation(moved(exact, 0.08, 99)).ratio > 1


def test_noise_that_the_first_draw_missed_raises_no_alarm():
    exact = torch.ones(20, 64)
    expected = Expected(exact, 0.005, lambda draw: moved(exact, 0.05 if draw == 3 else 0.01, draw))
    assert expected.deviation(moved(exact, 0.05, 99)).ratio < 1
    assert expected.deviation(moved(exact, 0.12, 99)).ratio > 1


@pytest.mark.hub
@pytest.mark.parametrize(
    ("spoil", "path"),
    [
        (lambda states: states, "packed"),
        (lambda states: states * 1.08, "plain"),
        (lambda states: torch.cat([states[:-1], moved(states[-1:].float(), 0.08, 0)]), "plain"),
    ],
    ids=["honest", "every token", "one token"],
)
def test_a_fault_of_8_percent_fails_on_smollm2(embed, monkeypatch, spoil, path):
    spoil_batches(monkeypatch, lambda states, _: spoil(states))
    run = embed(FOX, *HALF, "--template", "none", model=SMOL)
    assert run.json["encoder"]["path"] == path, run.err


@pytest.mark.hub
def test_an_honest_flan_t5_passes_with_its_pads(embed):
    flags = ["--template", "none", "--padding", "unmasked", "--max-length", 64]
    run = embed(FOX, *HALF, *flags, model="google/flan-t5-base")
    assert (run.json["encoder"]["path"], run.json["checked"]) == ("packed", 1), run.err
