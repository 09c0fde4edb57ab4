"""Where a model runs, and in which type."""

from importlib.metadata import version
from typing import Any

import torch

from tensorkiln import __version__
from tensorkiln.compute.products import bfloat16_wins, float32_library, rates
from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log
from tensorkiln.core.ranks import local_rank

# On a CPU, narrower products gain little or nothing from bfloat16, and only lose exactness.
_NARROWEST_FOR_BFLOAT16 = 128
# Only torch's own allocator on a GPU raises an error of a special type.
_OUT_OF_MEMORY = (
    *("can't allocate memory", "out of memory", "_STATUS_ALLOC_FAILED"),
    *("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "cudaErrorMemoryAllocation"),
)


def choose_device(name: str) -> torch.device:
    """Under torchrun, each rank gets a GPU of its own."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("--device cuda: torch sees no GPU. Check the driver, or use --device cpu.")
    if local_rank() >= torch.cuda.device_count():
        raise InputError(
            f"There are more processes on this node than its {torch.cuda.device_count()} GPUs. "
            "Lower their number."
        )
    torch.cuda.set_device(local_rank())
    # torch prefers cuDNN's attention from Hopper on, which compiles a plan for each new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.allow_tf32 = False  # or a convolution in float32 would not be one
    return torch.device("cuda", local_rank())


def choose_dtype(name: str, device: torch.device, width: int | None = None) -> torch.dtype:
    """`width` is that of the model's layers."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        pays = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        pays = (width is None or width >= _NARROWEST_FOR_BFLOAT16) and bfloat16_wins()
    return torch.bfloat16 if pays else torch.float32


def to_device(values: Any, device: torch.device) -> torch.Tensor:
    """To a GPU it goes from pinned memory, without waiting for the work queued there."""
    tensor = torch.as_tensor(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def has_flash_attention(like: torch.Tensor, head_width: int) -> bool:
    """`varlen_attn` has no other kernel to fall back on."""
    return (
        like.is_cuda
        and like.dtype in (torch.bfloat16, torch.float16)
        and head_width in range(8, 257, 8)
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(like.device) >= (8, 0)
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_out_of_memory(error: Exception) -> bool:
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or any(words in str(error) for words in _OUT_OF_MEMORY)


def describe(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """How tensors were made: recorded with them, but no part of their key."""
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "compute_dtype": dtype_name(dtype),
        "tensorkiln": __version__,
        "torch": str(torch.__version__),
        "transformers": version("transformers"),
    }


def announce(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Say what the model computes with, and give that as a record."""
    chosen = device.type == "cpu" and dtype == torch.float32
    record = describe(device, dtype) | {"matmul": float32_library() if chosen else "torch"}
    said = "Computing on {device} in {compute_dtype}, with {matmul}'s matrix product."
    if device.type == "cpu":
        measured = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in rates().items())
        said += f" One core's GFLOP/s: {measured}."
    log.info("%s", said.format_map(record))
    return record
