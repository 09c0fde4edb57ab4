"""A witness: a few inputs and what the live model made of them, saved beside a checkpoint."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from tensorkiln.checkpoints.runs.places import WITNESS
from tensorkiln.checkpoints.sources import misnamed
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.atomic import replacing
from tensorkiln.core.formats import require_known_format

FORMAT = 1
PRECISIONS = ("bfloat16", "float16", "float32")
"""The least exact first."""
_MOST_VALUES = 1 << 25
_INPUT = "input."


@dataclass(frozen=True)
class Witness:
    inputs: dict[str, Any]
    output: Tensor
    precision: str


def save_witness(
    folder: str | os.PathLike[str], model: Callable[..., Any], /, **inputs: Any
) -> None:
    """Run `model(**inputs)`, and save the inputs and the output in a checkpoint's folder.

    `tensorkiln convert` refuses a release that does not give that output. Call this on every rank,
    at the step that is saved. The inputs are tensors and plain values, under the names that the
    released model takes. `model` may be a function that calls a model with other arguments.
    """
    tensors = {name: one for name, one in inputs.items() if isinstance(one, Tensor)}
    try:
        values = json.dumps({name: one for name, one in inputs.items() if name not in tensors})
    except TypeError as error:
        raise InputError(f"save_witness takes tensors and plain values: {error}.") from error
    with torch.no_grad(), _evaluating(model), _watching_dtypes() as dtypes:
        output = main_output(model(**inputs))
    if output.numel() > _MOST_VALUES or not output.isfinite().all():
        raise InputError(
            f"save_witness needs a finite output of at most {_MOST_VALUES:,} values, and this one "
            f"has the shape {list(output.shape)}. Give it a few short inputs."
        )
    if torch.distributed.is_initialized() and torch.distributed.get_rank():
        return
    if output.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)  # they have the same number of digits
    precision = next(n for n in PRECISIONS if getattr(torch, n) in {*dtypes, torch.float32})
    named = {_INPUT + name: one for name, one in tensors.items()} | {"output": output}
    about = {"format": str(FORMAT), "precision": precision, "values": values}
    copies = {
        n: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for n, t in named.items()
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    with replacing(Path(folder, WITNESS)) as temporary:
        temporary.write_bytes(save(copies, about))


def main_output(result: Any) -> Tensor:
    """The logits, or else the first tensor that is no loss."""
    if isinstance(result, Mapping):
        result = result.get("logits", list(result.values()))
    if isinstance(result, list | tuple):
        result = next((one for one in result if isinstance(one, Tensor) and one.ndim), None)
    if not isinstance(result, Tensor) or not result.ndim:
        raise InputError("The model gave no logits or other tensor. Leave out `labels`.")
    return result


def read_witness(path: Path) -> Witness:
    try:
        with safe_open(path, "pt", backend="pread") as file:
            about = file.metadata()
            require_known_format(path, int(about["format"]), FORMAT)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        output = tensors.pop("output").float()
        inputs = {
            name.removeprefix(_INPUT): one.float() if one.is_floating_point() else one
            for name, one in tensors.items()
        }
        precision = PRECISIONS[PRECISIONS.index(about["precision"])]
        return Witness(json.loads(about["values"]) | inputs, output, precision)
    except InputError:
        raise
    except (SafetensorError, LookupError, TypeError, ValueError) as error:
        fault = (
            f"{path} is damaged, or save_witness did not write it. Restore it, or delete it to "
            "convert without a witness."
        )
        raise InputError(misnamed(path, "a safetensors file") or fault) from error


@contextmanager
def _evaluating(model: Callable[..., Any]) -> Iterator[None]:
    modes = {one: one.training for one in model.modules()} if isinstance(model, nn.Module) else {}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def _watching_dtypes() -> Iterator[set[torch.dtype]]:
    """Trainers widen the logits, so the output alone does not tell what the model computed in."""
    dtypes: set[torch.dtype] = set()

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            dtypes.add(output.dtype)

    with nn.modules.module.register_module_forward_hook(note):
        yield dtypes
