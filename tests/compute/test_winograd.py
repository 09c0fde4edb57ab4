import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tensorkiln.compute import winograd


@given(st.integers(1, 2), st.integers(1, 23), st.integers(1, 23), st.booleans())
def test_it_is_the_same_convolution(count, height, width, biased):
    torch.manual_seed(0)
    images, weight = torch.randn(count, 5, height, width), torch.randn(7, 5, 3, 3)
    bias = torch.randn(7) if biased else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_TILES_AT_ONCE", 8)
        result = winograd.Winograd(weight, bias)(images)
    assert (result - functional.conv2d(images, weight, bias, padding=1)).abs().max() < 2e-4
    if width > 1:
        assert (result - functional.conv2d(images, weight.flip(3), bias, padding=1)).abs().max() > 1
