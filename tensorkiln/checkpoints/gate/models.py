"""A release's model in transformers or diffusers, with lazy weights."""

import json
import mmap
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tensorkiln.checkpoints.export import DIFFUSERS_CLASS, Export
from tensorkiln.checkpoints.gate.lazy import LazyTensor, lazy, loaded
from tensorkiln.checkpoints.gate.lockstep import share_products
from tensorkiln.checkpoints.readers.stored import StoredTensor, Weight
from tensorkiln.checkpoints.readers.tensors import read_tensor
from tensorkiln.checkpoints.readers.unsharded import read_model
from tensorkiln.checkpoints.sources import SourceFiles
from tensorkiln.compute.kernels import hide_kernels_from_transformers
from tensorkiln.core.files.headers import FLOATS

hide_kernels_from_transformers()

LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
State = Mapping[str, Tensor]
Report = dict[str, Any]
"""The keys that were missing, unexpected or of another shape, as transformers lists them."""


def stand_ins(export: Export) -> State:
    """Zeros with the weights' names, shapes and types."""
    return {
        name: lazy(one.shape, dtype, partial(torch.zeros, one.shape, dtype=getattr(torch, dtype)))
        for name, one in export.tensors.items()
        for dtype in [export.dtype_of(name, one)]
    }


def unrounded(weights: Mapping[str, Weight]) -> State:
    """Straight from the checkpoint, before the cast."""
    return {
        name: lazy(one.shape, dtype, partial(read_tensor, one, dtype))
        for name, one in weights.items()
        for dtype in ["float32" if one.dtype in FLOATS else one.dtype]
    }


def written(folder: Path) -> State:
    index = read_model(folder, SourceFiles())
    return {name: lazy(one.shape, one.dtype, partial(_map, one)) for name, one in index.items()}


def _map(stored: StoredTensor) -> Tensor:
    """The mapping ends with the tensor, and so the pages stop counting as this process's."""
    dtype = getattr(torch, stored.dtype)
    if not stored.chunks:
        return torch.empty(stored.shape, dtype=dtype)
    [chunk] = stored.chunks
    skipped = chunk.offset % mmap.ALLOCATIONGRANULARITY
    with chunk.file.open("rb") as file:
        start, length = chunk.offset - skipped, chunk.length + skipped
        pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=start)
    return torch.frombuffer(pages, dtype=dtype, offset=skipped).view(stored.shape)


@contextmanager
def small_files(files: Mapping[str, bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        yield Path(folder)


def new_model(folder: Path) -> Any:
    """The model that the folder's config describes. Its parameters are on the meta device."""
    settings = json.loads((folder / "config.json").read_bytes())
    if DIFFUSERS_CLASS not in settings:
        config = transformers.AutoConfig.from_pretrained(folder, **LOCAL)
        loader = getattr(transformers, (config.architectures or ["AutoModelForCausalLM"])[0])
        is_auto = not issubclass(loader, transformers.PreTrainedModel)
        with torch.device("meta"):
            return loader.from_config(config) if is_auto else loader(config)

    import diffusers
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):  # some buffers are never saved
        return getattr(diffusers, settings[DIFFUSERS_CLASS]).from_config(settings)


def fill(folder: Path, state: State, dtype: str) -> tuple[Any, Report]:
    shell = new_model(folder)
    if not isinstance(shell, transformers.PreTrainedModel):
        return _fill_diffusers(shell, state, dtype)
    # Only the real loader knows which older names and layouts it translates.
    loader = type(shell)
    generation = None
    if loader.can_generate() and (folder / "generation_config.json").exists():
        generation = transformers.GenerationConfig.from_pretrained(folder)
    # Filling missing weights with random numbers would take the whole model's memory.
    members = {"initialize_weights": _initialise_buffers, "__module__": loader.__module__}
    uninitialised: Any = type(loader.__name__, (loader,), members)
    model, report = uninitialised.from_pretrained(
        None,
        config=shell.config,
        state_dict=dict(state),
        dtype=getattr(torch, dtype),
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **LOCAL,
    )
    if generation:
        model.generation_config = generation
    return model, report


def _initialise_buffers(model: Any) -> None:
    """RoPE's frequencies and the like are not saved. A head that is yet to be tied stays empty."""
    empty = [
        (module, name, one)
        for module in model.modules()
        for name, one in module.named_parameters(recurse=False)
        if not isinstance(one, LazyTensor) and one.ndim > 1
    ]
    for module, name, one in empty:
        setattr(module, name, nn.Parameter(one.to("meta")))
    transformers.PreTrainedModel.initialize_weights(model)
    for module, name, one in empty:
        setattr(module, name, one)


def _fill_diffusers(model: Any, state: State, dtype: str) -> tuple[Any, Report]:
    own = model.state_dict()
    misshapen = {name for name in own.keys() & state.keys() if own[name].shape != state[name].shape}
    # diffusers shows this list only through `from_pretrained`, which would read every weight into
    # memory. Here it decides no value, only the warning of what the release rounds.
    exact = set(getattr(model, "_keep_in_fp32_modules", None) or ())

    def cast(name: str, one: Tensor) -> Tensor:
        wanted = dtype if exact.isdisjoint(name.split(".")) else "float32"
        return one.to(getattr(torch, wanted)) if one.is_floating_point() else one

    fitting = {name: cast(name, one) for name, one in state.items() if name not in misshapen}
    found = model.load_state_dict(fitting, strict=False, assign=True)
    return model, {
        "missing_keys": set(found.missing_keys) - misshapen,
        "unexpected_keys": found.unexpected_keys,
        "mismatched_keys": [(name, state[name].shape, own[name].shape) for name in misshapen],
    }


def runnable(export: Export, state: State) -> Any:
    """In float32. Only its vectors and buffers are in memory."""
    with small_files(export.files) as folder:
        model, _ = fill(folder, state, "float32")
    for module in model.modules():
        for name, one in module.named_parameters(recurse=False):
            if isinstance(one, LazyTensor) and one.ndim < 2:
                setattr(module, name, nn.Parameter(loaded(one).clone(), requires_grad=False))
        for name, buffer in module.named_buffers(recurse=False):
            if isinstance(buffer, LazyTensor):
                setattr(module, name, loaded(buffer).clone())
    share_products(model)
    return model.eval().requires_grad_(False)
