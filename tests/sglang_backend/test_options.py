from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.core.errors import InputError
from tensorkiln.text.recipes.recipe import Recipe
from tensorkiln.text.settings import EmbedSettings
from tensorkiln.text.sglang.options import Placement, place, requests, require_servable


def settings(**fields):
    return EmbedSettings(model="m", prompts=["p"], out="o", backend="sglang", **fields)


def test_a_field_that_recipes_gain_is_refused():
    @dataclass(frozen=True)
    class Later(Recipe):
        new_step: bool = False

    config = {"architectures": ["LlamaForCausalLM"]}
    require_servable(settings(), Later("chat", 8, "tail", "float32"), config)
    with pytest.raises(InputError, match="--new-step"):
        require_servable(settings(), Later("chat", 8, "tail", "float32", new_step=True), config)


def test_each_rank_gets_gpus_of_its_own(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "run")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert place(settings(tp_size=4), gpus=8) == Placement("cuda", 4)
    assert place(settings(), gpus=0) == place(settings(device="cpu"), gpus=8) == Placement("cpu")
    with pytest.raises(InputError, match="makes 8 GPUs, and this node has 6"):
        place(settings(tp_size=4), gpus=6)
    with pytest.raises(InputError, match="sees no GPU"):
        place(settings(device="cuda"), gpus=0)


@given(st.lists(st.integers(0, 30)), st.integers(1, 60))
def test_requests_hold_each_sequence_once_within_the_budget(lengths, budget):
    groups = list(requests(lengths, budget))
    assert [n for group in groups for n in group] == [n for n, one in enumerate(lengths) if one]
    for group in groups:
        assert len(group) == 1 or 0 < sum(lengths[n] for n in group) <= budget
