"""Where a model runs, and in which type."""

from importlib.metadata import version
from typing import Any

import torch

from tensorkiln import __version__
from tensorkiln.core.errors import InputError
from tensorkiln.core.ranks import local_rank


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
    return torch.device("cuda", local_rank())


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        abilities = torch.cpu.get_capabilities()
        native = any(abilities.get(flag) for flag in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def to_device(values: Any, device: torch.device) -> torch.Tensor:
    """To a GPU it goes from pinned memory, without waiting for the work queued there."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_out_of_memory(error: Exception) -> bool:
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or "can't allocate memory" in str(error)


def describe(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """How tensors were made: recorded with them, but no part of their key."""
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "compute_dtype": dtype_name(dtype),
        "tensorkiln": __version__,
        "torch": str(torch.__version__),
        "transformers": version("transformers"),
    }
