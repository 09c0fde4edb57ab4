import numpy as np
import pytest
import torch
from torch import nn

from tensorkiln.compute import products


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    set_threads(1)


@pytest.mark.parametrize(
    ("dtype", "library", "count"),
    [(torch.float32, "numpy", 2), (torch.float32, "torch", 0), (torch.bfloat16, "numpy", 0)],
)
@torch.inference_mode()
def test_the_twin_agrees_and_the_model_is_left_alone(monkeypatch, dtype, library, count):
    monkeypatch.setattr(products, "float32_library", lambda: library)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 5), nn.GELU(), nn.Linear(5, 3, bias=False)).to(dtype)
    twin = products.with_fast_products(model)
    assert twin[0].weight is model[0].weight

    honest, calls = np.matmul, []
    monkeypatch.setattr(np, "matmul", lambda *both, out: calls.append(honest(*both, out=out)))
    inputs = torch.randn(2, 8, 7, dtype=dtype).transpose(1, 2)
    expected = model(inputs)
    assert not calls
    torch.testing.assert_close(twin(inputs), expected)
    assert len(calls) == count


@pytest.mark.parametrize("name", ["gelu_new", "gelu_pytorch_tanh"])
def test_a_twins_gelu_is_the_same_function_and_leaves_its_input(name):
    from transformers.activations import ACT2FN

    twin = products.with_fast_products(ACT2FN[name])
    inputs = torch.linspace(-12, 12, 300_000).view(500, 600).T
    before = inputs.clone()
    assert twin.forward is products.tanh_gelu
    assert (twin(inputs) - torch.nn.functional.gelu(before, approximate="tanh")).abs().max() < 1e-5
    assert (twin(inputs) - torch.nn.functional.gelu(before)).abs().max() > 1e-4
    assert torch.equal(inputs, before)
