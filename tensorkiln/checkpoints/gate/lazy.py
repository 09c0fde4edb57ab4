"""Weights that are read only while an operation uses them, so a model takes no memory.

transformers splits, joins and transposes tensors as it loads them. On a lazy tensor those steps
are only noted, and they are replayed whenever its values are needed.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

Read = Callable[[], Tensor]

_CPU = torch.device("cpu")
_aten = torch.ops.aten
_COPIES = (_aten.clone.default, _aten._to_copy.default)
_JOINS = (_aten.cat.default, _aten.stack.default)


class LazyTensor(Tensor):
    """`read` gives its values, perhaps in a narrower type than its own."""

    read: Read

    @staticmethod
    def __new__(cls, like: Tensor, read: Read) -> "LazyTensor":
        # Despite its name, this is how torch's notes on extending it make such a subclass.
        made: LazyTensor = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=_CPU
        )
        made.read = read
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: Any) -> Tensor:
        return torch.nn.Parameter(loaded(self).clone(), requires_grad=False)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _aten.embedding.default and not isinstance(args[1], cls):
            return func(args[0].read(), *args[1:], **kwargs).to(args[0].dtype)
        if func in _COPIES:
            like = func(
                _shell(args[0]), **kwargs | ({"device": None} if "device" in kwargs else {})
            )
            return cls(like, partial(_copy, args[0], like))
        if func.is_view or (func in _JOINS and all(isinstance(one, cls) for one in args[0])):
            like = func(*_each(_shell, args), **kwargs)
            read = partial(_replay, func, args, kwargs)
            if isinstance(like, Tensor):
                return cls(like, read if func.is_view else partial(_recent, read))
            return [cls(one, partial(_item, read, index)) for index, one in enumerate(like)]
        values = _each(loaded, args)
        if func.overloadpacket.__name__.endswith("_") and isinstance(args[0], cls):
            kept = values[0] = values[0].clone()
            args[0].read = lambda: kept
            func(*values, **{name: _each(loaded, one) for name, one in kwargs.items()})
            return args[0]
        return func(*values, **{name: _each(loaded, one) for name, one in kwargs.items()})


def lazy(shape: tuple[int, ...], dtype: str, read: Read) -> LazyTensor:
    return LazyTensor(torch.empty(shape, dtype=getattr(torch, dtype), device="meta"), read)


def loaded(tensor: LazyTensor) -> Tensor:
    return tensor.read().to(tensor.dtype)


def forget_recent() -> None:
    _recent.cache_clear()


@lru_cache(maxsize=2)  # a layer's two stacks of experts, which are taken one expert at a time
def _recent(read: Read) -> Tensor:
    return read()


def _each(change: Callable[[LazyTensor], Tensor], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_each(change, one) for one in value]
    return change(value) if isinstance(value, LazyTensor) else value


def _shell(tensor: LazyTensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _replay(func: Any, args: Any, kwargs: Any) -> Any:
    return func(*_each(lambda one: one.read(), args), **kwargs)


def _item(read: Callable[[], list[Tensor]], index: int) -> Tensor:
    return read()[index]


def _copy(source: LazyTensor, like: Tensor) -> Tensor:
    """Widening to float32 changes no value, so it waits until a block of rows is used."""
    values = source.read()
    if like.dtype != torch.float32 or not values.is_floating_point():
        values = values.to(like.dtype)
    return values.contiguous() if like.is_contiguous() else values
