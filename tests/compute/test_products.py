import numpy as np
import pytest
import torch
from torch import nn

from tensorkiln.compute.products import with_fast_products


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    set_threads(1)


@pytest.mark.parametrize(("dtype", "products"), [(torch.float32, 2), (torch.bfloat16, 0)])
@torch.inference_mode()
def test_the_twin_agrees_and_the_model_is_left_alone(monkeypatch, dtype, products):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 5), nn.GELU(), nn.Linear(5, 3, bias=False)).to(dtype)
    twin = with_fast_products(model)
    assert twin[0].weight is model[0].weight

    honest, calls = np.matmul, []
    monkeypatch.setattr(np, "matmul", lambda *both, out: calls.append(honest(*both, out=out)))
    inputs = torch.randn(2, 8, 7, dtype=dtype).transpose(1, 2)
    expected = model(inputs)
    assert not calls
    torch.testing.assert_close(twin(inputs), expected)
    assert len(calls) == products
