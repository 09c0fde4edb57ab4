"""Copies between a model's device and the host, for which a GPU's queue does not wait."""

from collections.abc import Sequence
from functools import cache

import torch

from tensorkiln.compute.queued import when_ready

Copy = Sequence[torch.Tensor]
"""Its one element is the tensor on the host. Asking for that waits until it has arrived."""


def to_host(tensor: torch.Tensor) -> Copy:
    """The values as they are now, whatever the model does to the tensor afterwards."""
    on_gpu = tensor.device.type == "cuda"
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=on_gpu)
    if not on_gpu:
        return [host.copy_(tensor.detach())]
    # The model's stream may write to the original while the other stream is still reading.
    private = tensor.detach().clone(memory_format=torch.contiguous_format)
    stream = _copy_stream(tensor.device)
    stream.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(stream):
        host.copy_(private, non_blocking=True)
        private.record_stream(stream)  # or the allocator could hand its memory on too early
        return when_ready(tensor.device, lambda: [host])


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type == "cuda":  # a copy from memory that is not pinned may wait for the queue
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
