import pytest
import torch

from tensorkiln.compute import products
from tensorkiln.compute.devices import choose_dtype, is_out_of_memory

INTEL = {"torch": 364, "numpy": 204, "bfloat16": 175}
AMD = {"torch": 100, "numpy": 180}


@pytest.mark.parametrize(
    ("rates", "width", "dtype", "library"),
    [
        (INTEL, 576, torch.float32, "torch"),
        (INTEL | {"bfloat16": 450}, 576, torch.float32, "torch"),
        (INTEL | {"bfloat16": 1400}, 576, torch.bfloat16, "torch"),
        (INTEL | {"bfloat16": 1400}, 64, torch.float32, "torch"),
        (AMD, 576, torch.float32, "numpy"),
        (AMD | {"bfloat16": 200}, 576, torch.float32, "numpy"),
        (AMD | {"numpy": 105}, 576, torch.float32, "torch"),
    ],
)
def test_a_cpu_leaves_float32_and_torch_only_for_a_clear_win(
    monkeypatch, rates, width, dtype, library
):
    monkeypatch.setattr(products, "rates", lambda: rates)
    assert choose_dtype("auto", torch.device("cpu"), width) == dtype
    assert products.float32_library() == library
    assert choose_dtype("bfloat16", torch.device("cpu"), width) == torch.bfloat16


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_is_measured_only_where_it_is_native(monkeypatch, set_threads, native):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    set_threads(2)
    assert ("bfloat16" in products.rates.__wrapped__()) == native
    assert torch.get_num_threads() == 2


def test_a_run_says_what_it_chose(embed):
    run = embed({"fox": "a fox"})
    library = run.json["encoder"]["matmul"]
    assert library == products.float32_library()
    assert f"Computing on cpu in float32, with {library}'s matrix product." in run.err


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.AcceleratorError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"), True),
        (RuntimeError("Triton Error [CUDA]: out of memory"), True),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), True),
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_each_way_to_run_out_of_memory_is_known(error, expected):
    assert is_out_of_memory(error) == expected
