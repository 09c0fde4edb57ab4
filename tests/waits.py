"""Ways to notice that code waits for a GPU, with one or without."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU, META = torch.device("cuda", 0), torch.device("meta")


class MetaAsGpu(TorchFunctionMode):
    """`meta` tensors say that they are on a GPU, so that the code takes its branches for one.

    They hold no values, so reading one back raises. So does a copy to them that would block.
    """

    def __init__(self):
        super().__init__()
        self.pinned = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        args = [self._real(one) for one in args]
        kwargs = {name: self._real(one) for name, one in (kwargs or {}).items()}
        name, queued = function.__name__, kwargs.get("non_blocking")
        if name == "__get__" and args[0].is_meta:
            pretended = {"device": GPU, "is_cuda": True}
            return pretended.get(function.__self__.__name__) or function(*args)
        if name == "pin_memory" or kwargs.pop("pin_memory", False):
            self.pinned.append(
                args[0].clone() if name == "pin_memory" else function(*args, **kwargs)
            )
            return self.pinned[-1]
        if name == "to" and queued and args[0].is_meta and args[1] == "cpu":
            return torch.zeros_like(args[0], device="cpu")

        result = function(*args, **kwargs)
        if name == "__setitem__" or (isinstance(result, Tensor) and result.is_meta):
            on_host = [one for one in args if isinstance(one, Tensor) and one.is_cpu]
            staged = queued and all(any(one is pin for pin in self.pinned) for one in on_host)
            listed = name == "__getitem__" and isinstance(args[1], list)
            if (on_host and not staged) or listed or name in ("tensor", "as_tensor", "new_tensor"):
                raise RuntimeError(f"{name} copies from pageable memory, or blocks")
        return result

    @staticmethod
    def _real(value):
        return META if isinstance(value, torch.device) and value == GPU else value


@contextmanager
def real_gpu_never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
