"""A module's result becomes one `[tokens, width]` matrix, or is refused.

Each message continues a sentence that starts with the layer's name.
"""

from collections.abc import Mapping
from typing import Any

import torch

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.headers import FLOATS
from tensorkiln.core.wording import first_line
from tensorkiln.probes.recorder.options import Output


def matrix_of(result: Any, output: Output, batch_index: int | None) -> torch.Tensor:
    tensor = _chosen(result, output)
    # A DTensor, which has `placements`, holds only this rank's part of the values.
    if tensor.is_nested or tensor.is_meta or tensor.is_sparse or hasattr(tensor, "placements"):
        raise InputError(
            "gave a nested, sparse, distributed or meta tensor. Give the recorder "
            "output=a function that returns a plain one"
        )
    if (dtype := str(tensor.dtype).removeprefix("torch.")) not in FLOATS:
        raise InputError(f"gave {dtype} values. Give the recorder output=lambda x: x.float()")
    shape = list(tensor.shape)
    if len(shape) > 3 or not tensor.numel():
        raise InputError(
            f"gave shape {shape}, which is not [batch, tokens, width]. Give the recorder "
            "output=a function that makes it so, such as lambda x: x.flatten(2).mT for a "
            "convolution"
        )
    if len(shape) < 3:
        if batch_index is not None:  # its rows could be the batch's, or all of its tokens
            raise InputError(
                f"gave shape {shape}, and batch_index needs [batch, tokens, width]. Give the "
                "recorder output=a function that makes it so, such as lambda x: x[:, None]"
            )
        return tensor.detach().reshape(-1, shape[-1] if shape else 1)
    if batch_index is None and len(tensor) > 1:
        raise InputError(
            f"gave shape {shape}, a batch of {len(tensor)}. Run one prompt at a time, or give the "
            "recorder batch_index=N for the row to keep. If the tokens come first, give it "
            "output=lambda x: x.transpose(0, 1)"
        )
    if (row := batch_index or 0) >= len(tensor):
        raise InputError(f"gave a batch of {len(tensor)}, with no row {row}. Lower batch_index")
    return tensor.detach()[row]


def _chosen(result: Any, output: Output) -> torch.Tensor:
    if callable(output):
        chosen = output(result)
    elif output is not None:
        if isinstance(result, torch.Tensor):  # an index would take a row of the batch
            raise InputError(
                f"gave one tensor, so output={output!r} means nothing for it. Leave that out, or "
                "give it by layer, as output={name: index}"
            )
        try:
            chosen = _part(result, output)
        except (LookupError, TypeError) as error:
            raise InputError(
                f"gave {_described(result)}, with no {output!r} ({first_line(error)}). "
                "Give another output"
            ) from None
    elif isinstance(result, torch.Tensor):
        chosen = result
    elif len(tensors := _tensors(result)) == 1:
        [chosen] = tensors.values()
    else:
        # Not simply the first: a joint block of text and image may return the text first.
        raise InputError(
            f"gave {_described(result)}. Say which tensor to keep: give the recorder "
            "output=an index, a key or a function"
        )
    if not isinstance(chosen, torch.Tensor):
        raise InputError(f"gave {_described(chosen)} as its output. Choose a tensor with output")
    return chosen


def _part(result: Any, key: int | str) -> Any:
    if isinstance(key, str) and not isinstance(result, Mapping) and hasattr(result, key):
        return getattr(result, key)  # of a named tuple or a dataclass
    return result[key]


def _tensors(result: Any) -> dict[Any, torch.Tensor]:
    if isinstance(result, tuple | list):
        result = dict(enumerate(result))
    parts = result.items() if isinstance(result, Mapping) else ()
    return {key: part for key, part in parts if isinstance(part, torch.Tensor)}


def _described(result: Any) -> str:
    shapes = ", ".join(f"{key!r}: {list(one.shape)}" for key, one in _tensors(result).items())
    return f"a {type(result).__name__}" + (f" of tensors ({shapes})" if shapes else "")
