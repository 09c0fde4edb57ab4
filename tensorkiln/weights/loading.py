"""Reading a model's weights, and accounting for those that loading did not use."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log
from tensorkiln.core.wording import some
from tensorkiln.weights.files import UNQUANTISED

_OLD_BUFFERS = {"masked_bias", "causal_mask", "inv_freq", "position_ids", "token_type_ids"}


@contextmanager
def opened_weights(paths: Iterable[Path], *, may_change: bool) -> Iterator[dict[str, Any]]:
    """A state dict. A safetensors file is read a tensor at a time, and only as far as needed.

    A file that may change is never mapped: cutting it would kill this process with SIGBUS.
    """
    tensors: dict[str, Any] = {}
    with ExitStack() as files:
        for path in paths:
            if path.suffix == ".safetensors":
                opened = safe_open(path, "pt", backend="pread" if may_change else "mmap")
                file = files.enter_context(opened)
                tensors |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            else:
                mapped = not may_change and zipfile.is_zipfile(path)
                tensors |= torch.load(path, "cpu", weights_only=True, mmap=mapped)
        yield tensors


def require_all_set(folder: Path, report: dict[str, Any], idle: tuple[str, ...]) -> None:
    """`report` is what `from_pretrained` tells. Weights with the `idle` prefixes may be lacking."""
    unset = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if random := sorted(key for key in unset if not key.startswith(idle)):
        raise InputError(
            f"{folder} leaves these weights randomly initialised, since they are missing or have "
            f"another shape: {some(random)}. Use the checkpoint that belongs to this config.json."
        )


def account_for_unused(
    folder: Path,
    model: torch.nn.Module,
    keys: Iterable[str],
    idle: tuple[str, ...],
    known_parts: re.Pattern[str],
) -> None:
    """`keys` are in the files and not in the model. No input passes through the `idle` prefixes."""
    modules = dict(model.named_modules())
    inside, known, unknown = [], set[str](), set[str]()
    for stored in sorted(keys):
        prefix = f"{model.base_model_prefix}."
        key = stored if stored.split(".")[0] in modules else stored.removeprefix(prefix)
        top, (parent, _, leaf) = key.split(".")[0], key.rpartition(".")
        beside_weight = hasattr(modules.get(parent), "weight")
        if "lm_head" in key.split("."):  # LLaVA and its kin keep it within the language model
            known.add("lm_head")
        elif top not in modules or key.startswith(idle):
            (known if known_parts.fullmatch(top) else unknown).add(top)
        elif leaf in _OLD_BUFFERS or (leaf == "bias" and parent in modules and not beside_weight):
            continue
        elif not leaf.startswith("_") and (beside_weight or re.search("weight|scale|lora", leaf)):
            inside.append(stored)
        else:
            unknown.add(stored)
    if inside:
        raise InputError(
            f"{folder} has weights within the encoder that nothing would use: {some(inside)}. "
            + _remedy(inside)
        )
    if known:
        log.info(
            "Not used, since nothing that is stored passes through them: %s.", some(sorted(known))
        )
    if unknown:
        log.warning(
            "These weights in %s are not used, so the stored tensors do not reflect them: %s.",
            folder,
            some(sorted(unknown)),
        )


def _remedy(keys: list[str]) -> str:
    if any("lora" in key.lower() for key in keys):
        return "Merge the adapter with peft's merge_and_unload, and save the model again."
    if any("scale" in key for key in keys):
        return f"They look like the scales of a quantisation. {UNQUANTISED}"
    return (
        "Use the config.json that belongs to this checkpoint. If they are meant to be left out, "
        "load the model in transformers and save it again."
    )
