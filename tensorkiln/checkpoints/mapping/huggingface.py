"""The adapter for any model of transformers or diffusers, whichever trainer saved it."""

import math
import re
from pathlib import Path
from typing import Any, get_args

from tensorkiln.checkpoints.export import Export
from tensorkiln.checkpoints.hrm import adapter as hrm
from tensorkiln.checkpoints.hrm.settings import CONFIG, EPOCH_PREFIX
from tensorkiln.checkpoints.mapping import torchtitan
from tensorkiln.checkpoints.mapping.lora import Merged, merge
from tensorkiln.checkpoints.mapping.lora_config import read_lora_config
from tensorkiln.checkpoints.mapping.model_files import read_config, release_files
from tensorkiln.checkpoints.mapping.state_dicts import HEAD, embedding_among, model_state
from tensorkiln.checkpoints.readers.stored import Index, Weight, stored_in
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.checkpoints.sources import SourceFiles
from tensorkiln.core.errors import InputError
from tensorkiln.core.settings import Dtype

# Many models keep these in float32: rounded, a router would choose other experts.
_KEPT_IN_FLOAT32 = re.compile(
    r"\.(gate\.weight|e_score_correction_bias|expert_bias|dt_bias|A_log|sinks)$"
)


def adapt(folder: Path, index: Index, settings: ExportSettings, sources: SourceFiles) -> Export:
    if any(key.endswith(hrm.BUFFER) for key in index):
        raise InputError(
            f"{folder} is of an HRM-Text run, whose config is made from the run's settings. Leave "
            f"out --hf-config, and keep the folder's name {EPOCH_PREFIX}<N> and {CONFIG} beside it."
        )
    state = model_state(folder, index, settings.use_ema)
    lora = read_lora_config(folder, state.weights, sources)
    path, config = read_config(folder, settings, sources, lora.base_folder if lora else None)
    weights: dict[str, Weight] = dict(state.weights)
    dropped, notes, merged = dict(state.dropped), list(state.notes), None
    if lora:
        merged = merge(folder, state.weights, lora, path.parent, sources)
        weights, notes = dict(merged.weights), notes + merged.notes
        dropped["replaced by a trained copy"] = merged.replaced
        if _may_have_a_tied_head(config) and _untie(weights, merged):
            config["tie_word_embeddings"] = False
            notes.append("The adapter changes the embedding or the head, so they are untied.")

    kept = merged.lora.tensors if merged and settings.lora == "keep" else None
    if kept and merged and not merged.only_adapter:
        notes.append(
            "The adapter leaves out the checkpoint's base weights. If the run changed them, as by "
            "adding tokens, use --lora merge."
        )
    dtype = settings.dtype or _default_dtype({} if kept else config, kept or weights)
    if dtype not in get_args(Dtype):
        raise InputError(f"{path}: cannot write weights as {dtype!r}. Pass --dtype.")
    reference = None
    if torchtitan.applies(weights):
        if kept:
            raise InputError(f"{folder}: peft cannot take torchtitan's LoRA. Use --lora merge.")
        reference = torchtitan.reference(path, config, weights, dtype)
        weights, dropped["computed from the config"] = torchtitan.rename(path, config, weights)

    tied = []
    if config.get("tie_word_embeddings") and HEAD in weights and (name := embedding_among(weights)):
        head, embedding = weights.pop(HEAD), weights[name]
        tied.append((state.raw.get(head.key, head), state.raw.get(embedding.key, embedding)))
        if head.key in state.raw and embedding.key not in state.raw:  # one parameter, one EMA
            weights[name] = head
        else:
            dropped["tied to the input embedding"] = [one.key for one in stored_in([head])]
    files, more = release_files(folder, path, config | {"dtype": dtype}, settings, sources)
    return Export(
        tensors=weights,
        dropped={rule: keys for rule, keys in dropped.items() if keys},
        files=files,
        uses_ema=state.uses_ema,
        dtype=dtype,
        notes=notes + more,
        tied=tied,
        uncast=set(filter(_KEPT_IN_FLOAT32.search, weights)),
        reference=reference,
        lora=merged.lora if merged else None,
    )


def _default_dtype(config: dict[str, Any], weights: dict[str, Weight]) -> Any:
    largest = max(weights.values(), key=lambda weight: math.prod(weight.shape))
    return config.get("dtype") or config.get("torch_dtype") or largest.dtype


def _may_have_a_tied_head(config: dict[str, Any]) -> bool:
    """Configs leave out a key that has its class's default, and for many classes that is true."""
    [name, *_] = config.get("architectures") or ["CausalLM"]
    has_head = name.endswith(("CausalLM", "LMHeadModel", "ConditionalGeneration"))
    return has_head and bool(config.get("tie_word_embeddings", True))


def _untie(weights: dict[str, Weight], merged: Merged) -> bool:
    """Give the head its own tensor, where the adapter has changed it or the embedding."""
    embedding = embedding_among(weights)
    if embedding is None or merged.changed.isdisjoint((HEAD, embedding)):
        return False
    for tensors in (weights, merged.lora.base):
        tensors.setdefault(HEAD, merged.original[embedding])
    return True
