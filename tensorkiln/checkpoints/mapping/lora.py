"""Merging a LoRA: each adapted weight becomes its base plus the scaled product of two factors."""

import re
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

from tensorkiln.checkpoints.export import Lora
from tensorkiln.checkpoints.mapping.lora_config import FACTOR, PEFT, LoraConfig
from tensorkiln.checkpoints.mapping.state_dicts import HEAD, embedding_among
from tensorkiln.checkpoints.readers.stored import DerivedTensor, Index, Weight
from tensorkiln.checkpoints.readers.unsharded import read_model
from tensorkiln.checkpoints.sources import SourceFiles
from tensorkiln.core.errors import InputError
from tensorkiln.core.wording import some

if TYPE_CHECKING:
    from torch import Tensor

_TRAINED_COPY = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")
_FROZEN = re.compile(r"\.(base_layer|original_module)(?=\.)")
_HEADS = (HEAD, "embed_out.weight")  # GPT-NeoX's, before transformers 5

Factors = dict[str, Weight]
"""By the end of peft's name for each: `A`, `B`, `embedding_A`, `magnitude_vector`."""


@dataclass(frozen=True)
class Merged:
    weights: dict[str, Weight]
    lora: Lora
    original: dict[str, Weight]
    """The model before the adapter changed anything."""
    changed: set[str]
    replaced: list[str]
    """The keys of the frozen tensors that have a trained copy."""
    notes: list[str]
    only_adapter: bool
    """Whether the checkpoint lacks the base weights."""


def merge(
    folder: Path, state: Index, config: LoraConfig, model: Path, sources: SourceFiles
) -> Merged:
    """`model` is the folder of the base weights, for a checkpoint that has only the adapter."""
    modules, saved, trained = _sort(folder, state, config)
    notes, original = [], dict(saved)
    adapted = {f"{module}.weight" for module in modules}
    # peft's own file can have all of these too, as it saves an adapted embedding or head.
    from_peft = any(c.file.stem == "adapter_model" for one in state.values() for c in one.chunks)
    if only_adapter := from_peft or not adapted <= saved.keys():
        original, trained = _base(folder, config, model, sources), saved | trained
        if not adapted - {HEAD} <= original.keys():
            from tensorkiln.checkpoints.mapping.loaded_names import with_loaded_names

            original = with_loaded_names(original, model)
        notes.append(f"The checkpoint has only the adapter, so the base comes from {model.name}.")
    replaced = [
        saved[name].key for name in trained if saved.get(name, trained[name]) != trained[name]
    ]
    base = original | trained
    if HEAD in adapted and (embedding := embedding_among(original)):
        base.setdefault(HEAD, original[embedding])  # a tied head is not saved
    if absent := [module for module in modules if f"{module}.weight" not in base]:
        raise InputError(
            f"{model} has no weights for {some(absent)}, which the LoRA in {folder} adapts. Give "
            "--hf-config the model that it was trained on."
        )
    merged = {
        f"{module}.weight": _merged(module, base, factors, config)
        for module, factors in modules.items()
    }
    resized = {} if only_adapter else _resized(base, config, sources)
    lora = _for_peft(modules, base, resized | trained, config)
    changed = {*merged, *trained}
    return Merged(base | merged, lora, base | original, changed, replaced, notes, only_adapter)


def _resized(
    weights: dict[str, Weight], config: LoraConfig, sources: SourceFiles
) -> dict[str, Weight]:
    """The embedding and the head, if the adapter names a local model with another vocabulary."""
    path = config.base_folder and sources.first([config.base_folder / "config.json"])
    base = sources.read_mapping(path) if path else {}
    size = (base.get("text_config") or base).get("vocab_size")
    names = {*_HEADS, embedding_among(weights)}
    return {
        name: weight
        for name, weight in weights.items()
        if name in names and size not in (None, weight.shape[0])
    }


def _sort(
    folder: Path, state: Index, config: LoraConfig
) -> tuple[dict[str, Factors], dict[str, Weight], dict[str, Weight]]:
    """Each adapted module's factors, the model's own tensors, and the trained copies of some."""
    modules: dict[str, Factors] = {}
    saved: dict[str, Weight] = {}
    trained: dict[str, Weight] = {}
    adapters = set()
    for key, stored in state.items():
        name = key.removeprefix(PEFT)
        if factor := FACTOR.fullmatch(name):
            kind = factor["kind"].upper() if len(factor["kind"]) == 1 else factor["kind"]
            modules.setdefault(factor["module"], {})[kind] = stored
            adapters.add(factor["adapter"])
        elif _TRAINED_COPY.search(name):
            trained[_TRAINED_COPY.sub("", name)] = stored
        else:
            saved[_FROZEN.sub("", name)] = stored
    if len(adapters) > 1:
        raise InputError(
            f"{folder} has the adapters {some(sorted(map(str, adapters)))}, and {config.path} "
            "describes one. Save the model with only the adapter to release."
        )
    return modules, saved, trained


def _base(folder: Path, config: LoraConfig, model: Path, sources: SourceFiles) -> dict[str, Weight]:
    if config.changes_its_base:
        raise InputError(
            f"{config.path}: {config.init_lora_weights} changes the base weights, and {folder} "
            "lacks them. Save the adapter with peft's path_initial_model_for_weight_conversion."
        )
    if not (index := read_model(model, sources)):
        raise InputError(
            f"{folder} has only a LoRA adapter, and {model} has no safetensors weights to merge it "
            "into. Give --hf-config the whole folder of the model that it was trained on."
        )
    return {name: replace(stored, key=f"base model: {name}") for name, stored in index.items()}


def _merged(
    module: str, base: dict[str, Weight], factors: Factors, config: LoraConfig
) -> DerivedTensor:
    weight = base[f"{module}.weight"]
    stem = "embedding_" if "embedding_A" in factors else ""
    wanted = {f"{stem}A", f"{stem}B", *["magnitude_vector"] * config.use_dora}
    if factors.keys() != wanted:
        raise InputError(
            f"{config.path} calls for {some(sorted(f'lora_{kind}' for kind in wanted))} in "
            f"{module}, which has {some(sorted(f'lora_{kind}' for kind in factors))}. Use the "
            "file of this run."
        )
    down, up = factors[f"{stem}A"], factors[f"{stem}B"]
    rank = down.shape[0]
    if rank != config.rank_of(module):
        raise InputError(
            f"{config.path} gives {module} the rank {config.rank_of(module)}, and the checkpoint "
            f"has {rank}. Use the file of this run, since its alpha may be another too."
        )
    inputs, outputs = prod(down.shape) // rank, prod(up.shape) // rank
    if inputs * outputs != prod(weight.shape):
        raise InputError(
            f"The LoRA of {module} is for {outputs} x {inputs} weights, and the model's are "
            f"{list(weight.shape)}. Give --hf-config the model that it was trained on."
        )
    # Embeddings and GPT-2's layers keep their inputs first. peft, too, goes by the layer.
    square, inputs_first = inputs == outputs, weight.shape == (inputs, outputs)
    transposed = bool(stem) or (_is_conv1d(module, base) if square else inputs_first)
    scale, magnitude = config.scale_of(module), factors.get("magnitude_vector")
    compute = partial(_compute, weight, down, up, magnitude, scale, transposed)
    parts = (weight, *factors.values())
    settings = f"{scale} {transposed}"
    return DerivedTensor(f"{module}.weight", weight.dtype, weight.shape, parts, compute, settings)


def _is_conv1d(module: str, base: dict[str, Weight]) -> bool:
    """The config's `fan_in_fan_out` describes only the last layer that peft adapted."""
    attention = base.get(f"{module.rpartition('.')[0]}.c_attn.weight")
    return attention is not None and attention.shape[0] < attention.shape[1]


def _compute(
    base: Weight, down: Weight, up: Weight, magnitude: Weight | None, scale: float, transposed: bool
) -> "Tensor":
    from tensorkiln.checkpoints.readers.tensors import read_tensor

    weight, first = read_tensor(base, "float32"), read_tensor(down, "float32").flatten(1)
    rows = weight.T if transposed else weight.view(-1, first.shape[1])
    rows.addmm_(read_tensor(up, "float32").view(-1, len(first)), first, alpha=scale)
    if magnitude:  # DoRA learns each row's length apart from its direction
        rows *= (read_tensor(magnitude, "float32").flatten() / rows.norm(dim=1))[:, None]
    return weight


def _for_peft(
    modules: dict[str, Factors],
    base: dict[str, Weight],
    trained: dict[str, Weight],
    config: LoraConfig,
) -> Lora:
    tensors = dict(trained)
    for name, weight in base.items():
        module = name.removesuffix(".bias")
        if module != name and (
            config.bias == "all" or (config.bias != "none" and module in modules)
        ):
            tensors[name] = weight
    for module, factors in modules.items():
        for leaf in {f"{module}.weight", f"{module}.bias"} & tensors.keys():
            tensors[leaf.replace(module, f"{module}.base_layer")] = tensors.pop(leaf)
        for kind, factor in factors.items():
            tensors[f"{module}.lora_{kind}{'.weight' * (len(kind) == 1)}"] = factor
    written = {"peft_type": "LORA", "target_modules": sorted(modules)} | config.written
    return Lora(
        written, {PEFT + name: one for name, one in tensors.items()}, base, config.changes_its_base
    )
