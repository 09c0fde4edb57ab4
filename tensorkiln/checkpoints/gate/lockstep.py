"""Many forward passes of a lazy model, taken through it together, a layer at a time.

Each pass is ordinary code in a greenlet of its own. It stops at a linear layer until all have come
to one, so that the layer's weight is read once for all of them.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from tensorkiln.checkpoints.gate.lazy import LazyTensor
from tensorkiln.compute.lanes import one_core

T = TypeVar("T")
_BLOCK_VALUES = 1 << 19  # in float32, a block stays in the CPU's cache
_VALUES_FOR_A_CORE = 1 << 25  # with fewer to multiply, waking it takes longer than it saves


class _Pass(greenlet):  # type: ignore[misc]
    """It yields a layer and its input, or further passes to wait for."""

    def __init__(self, work: Callable[[], Any], waiter: "_Pass | None", place: int) -> None:
        super().__init__(lambda _: work())
        self.waiter, self.place, self.results, self.left = waiter, place, list[Any](), 0


def share_products(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear and isinstance(layer.weight, LazyTensor):
            layer.forward = partial(_linear, layer)  # type: ignore[method-assign]


def together(works: Sequence[Callable[[], T]]) -> list[T]:
    """The result of each. One of them may call this again."""
    if isinstance(current := getcurrent(), _Pass):
        return list(_scheduler(current).switch(None, works)) if works else []
    # Spread over all cores, each of these small operations would wait for the slowest of them.
    cores = torch.get_num_threads()
    with one_core(), ThreadPoolExecutor(cores, initializer=_use_one_core) as pool:
        return _schedule(_Pass(partial(together, works), None, 0), pool, cores)


def _use_one_core() -> None:
    torch.get_num_threads()  # a thread's first use of torch resets its count
    torch.set_num_threads(1)


def _schedule(root: _Pass, pool: ThreadPoolExecutor, cores: int) -> list[Any]:
    ready: deque[tuple[_Pass, Any]] = deque([(root, None)])
    while True:
        stopped: dict[nn.Linear, list[tuple[_Pass, Tensor]]] = {}
        while ready:
            one, given = ready.popleft()
            said = one.switch(given)
            if one.dead and one.waiter is None:
                return list(said)
            if one.dead and one.waiter is not None:
                one.waiter.results[one.place], one.waiter.left = said, one.waiter.left - 1
                ready.extend([] if one.waiter.left else [(one.waiter, one.waiter.results)])
            elif said[0] is None:
                one.results, one.left = [None] * len(said[1]), len(said[1])
                ready.extend((_Pass(work, one, n), None) for n, work in enumerate(said[1]))
            else:
                stopped.setdefault(said[0], []).append((one, said[1]))
        for layer, waiting in stopped.items():
            outputs = _products(layer, [inputs for _, inputs in waiting], pool, cores)
            ready.extend(zip((one for one, _ in waiting), outputs, strict=True))


def _scheduler(current: _Pass) -> greenlet:
    assert current.parent is not None
    return current.parent


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if isinstance(current := getcurrent(), _Pass):
        output: Tensor = _scheduler(current).switch(layer, inputs)
        return output
    return nn.functional.linear(inputs, layer.weight, layer.bias)


def _products(
    layer: nn.Linear, inputs: list[Tensor], pool: ThreadPoolExecutor, cores: int
) -> list[Tensor]:
    """Equal inputs are computed once, so a control that changes nothing stays exactly equal."""
    keys = [one.numpy().tobytes() for one in inputs]
    distinct = {key: one.reshape(-1, one.shape[-1]) for key, one in zip(keys, inputs, strict=True)}
    rows = torch.cat([*distinct.values()])
    weight = layer.weight.read() if isinstance(layer.weight, LazyTensor) else layer.weight
    whole = rows.new_empty(len(rows), len(weight))
    cores = max(1, min(cores, len(rows) * weight.numel() // _VALUES_FOR_A_CORE))
    step = max(1, _BLOCK_VALUES // weight.shape[1])

    @torch.no_grad()
    def multiply(core: int) -> None:
        wide = rows.new_empty(min(step, len(weight)), weight.shape[1])
        for start in range(core * step, len(weight), cores * step):
            block = weight[start : start + step]
            torch.mm(rows, wide[: len(block)].copy_(block).T, out=whole[:, start : start + step])

    others = [pool.submit(multiply, core) for core in range(1, cores) if core * step < len(weight)]
    multiply(0)
    for other in others:
        other.result()
    if layer.bias is not None:
        whole += layer.bias
    outputs = dict(zip(distinct, whole.split([len(one) for one in distinct.values()]), strict=True))
    return [
        outputs[key].reshape(*one.shape[:-1], whole.shape[1]).clone()
        for key, one in zip(keys, inputs, strict=True)
    ]
