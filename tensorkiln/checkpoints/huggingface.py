"""The adapter for a checkpoint whose keys are Hugging Face names already."""

import math
import re
from pathlib import Path
from typing import Any, get_args

from tensorkiln.checkpoints.dcp import StoredTensor
from tensorkiln.checkpoints.export import Export, by_plain_name, json_file, without_wrappers
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.checkpoints.sources import Sources
from tensorkiln.checkpoints.tokenizer import (
    PROCESSOR_FILES,
    TOKENIZER,
    VOCABULARY_FILES,
    parse_tokenizer,
    read_tokenizer_files,
)
from tensorkiln.core.errors import InputError
from tensorkiln.core.settings import Dtype
from tensorkiln.core.wording import some

_OPTIMIZER = re.compile(r"(^|\.)optim(izers?)?(_state(_dict)?)?\.")
_OPTIMIZER_STATE = re.compile(r"(?:^|\.)state\.(?P<parameter>.+)\.(?P<kind>\w+)$")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|embeddings)\.weight$")
_HEAD = "lm_head.weight"
# Many models keep these in float32: rounded, a router would choose other experts.
_KEPT_IN_FLOAT32 = re.compile(
    r"\.(gate\.weight|e_score_correction_bias|expert_bias|dt_bias|A_log|sinks)$"
)


def adapt(
    folder: Path, index: dict[str, StoredTensor], settings: ExportSettings, sources: Sources
) -> Export:
    assert settings.hf_config is not None
    path = settings.hf_config
    path = path if path.is_file() else path / "config.json"
    if not path.is_file():
        raise InputError(f"{path} is missing. Give --hf-config a folder with the model's config.")
    config = sources.read_mapping(path)
    if "model_type" not in config:
        raise InputError(f"{path} has no model_type. Give --hf-config a transformers config.")

    optimizer = [key for key in index if _OPTIMIZER.search(key)]
    weights, notes = _model_state(
        folder, [t for t in index.values() if not _OPTIMIZER.search(t.key)]
    )
    model_keys = {stored.key for stored in weights.values()}

    tied = []
    embeddings = [stored for name, stored in weights.items() if _EMBEDDING.search(name)]
    if config.get("tie_word_embeddings") and _HEAD in weights and len(embeddings) == 1:
        tied.append((weights.pop(_HEAD), embeddings[0]))

    averages = {} if settings.use_ema is False else _averages(folder, index, optimizer, weights)
    if settings.use_ema and not averages:
        raise InputError(
            f"{folder} has no EMA weights (param_ema in the optimizer's state). "
            "For its raw weights, pass --ckpt-use-ema false."
        )
    if settings.use_ema is None and not averages:
        notes.append("The optimizer's state has no EMA, so these are the raw weights.")
    used = {stored.key for stored in averages.values()}
    dropped = {
        "optimizer state": [key for key in optimizer if key not in used],
        "raw weights, not used": [weights[name].key for name in averages],
        "tied to the input embedding": [head.key for head, _ in tied],
        "outside the model's state": sorted(index.keys() - model_keys - set(optimizer)),
    }

    stored_dtype = max(weights.values(), key=lambda stored: math.prod(stored.shape)).dtype
    dtype = settings.dtype or config.get("dtype") or config.get("torch_dtype") or stored_dtype
    if dtype not in get_args(Dtype):
        raise InputError(f"{path}: cannot write weights as {dtype!r}. Pass --dtype.")
    config.pop("torch_dtype", None)
    config.pop("_name_or_path", None)

    if classes := config.get("architectures"):  # FSDP2 renames the class of what it wraps
        config["architectures"] = [name.removeprefix("FSDP") for name in classes]
    files = _tokenizer(path.parent, config, settings, sources)
    if not files:
        notes.append(f"There is no tokenizer beside {path.name}; --tokenizer-path adds one.")
    if (path.parent / "additional_chat_templates").is_dir():
        notes.append("The folder additional_chat_templates is not part of the release.")
    for name in PROCESSOR_FILES:
        if (path.parent / name).is_file():
            files[name] = sources.read(path.parent / name)
    files["config.json"] = json_file(config | {"dtype": dtype})
    files["generation_config.json"] = json_file(_generation_config(path.parent, config, sources))
    return Export(
        tensors=weights | averages,
        dropped={rule: keys for rule, keys in dropped.items() if keys},
        files=files,
        uses_ema=bool(averages),
        dtype=dtype,
        notes=notes,
        tied=tied,
        uncast=set(filter(_KEPT_IN_FLOAT32.search, weights)),
    )


def _model_state(
    folder: Path, tensors: list[StoredTensor]
) -> tuple[dict[str, StoredTensor], list[str]]:
    """The model's own state dict, wherever the trainer nested it, and notes on any rival."""
    # At the top level, a name with no dot is the trainer's: a step count, a random state.
    tensors = [stored for stored in tensors if "." in stored.key]
    homes = sorted({stored.path[:-1] for stored in tensors if stored.path[-1].endswith(".weight")})
    named = [home for home in homes if home[-1:] in ((), ("model",))]
    if len(chosen := named or homes) != 1:
        found = some(".".join(home) for home in homes) or "none"
        raise InputError(
            f"{folder} should hold one state dict with Hugging Face names, and has {found}. "
            'Save the model\'s state dict under "model".'
        )
    home = chosen[0]
    notes = [
        f"The weights under {'.'.join(other)!r} are not used." for other in homes if other != home
    ]
    return by_plain_name((t.path[-1], t) for t in tensors if t.path[:-1] == home), notes


def _averages(
    folder: Path,
    index: dict[str, StoredTensor],
    optimizer: list[str],
    weights: dict[str, StoredTensor],
) -> dict[str, StoredTensor]:
    """The EMA of every trained parameter, or of none. Buffers and frozen ones have no state."""
    trained, averages = set(), {}
    for key in optimizer:
        if state := _OPTIMIZER_STATE.search(without_wrappers(key)):
            trained.add(state["parameter"])
            if state["kind"] == "param_ema":
                averages[state["parameter"]] = index[key]
    unmatched = (trained - averages.keys()) | (averages.keys() - weights.keys() - {_HEAD})
    if averages and unmatched:
        raise InputError(
            f"{folder}: EMA and parameters do not pair up at {some(sorted(unmatched))}. "
            "For the raw weights, pass --ckpt-use-ema false."
        )
    return {name: averages[name] for name in weights if name in averages}


def _tokenizer(
    folder: Path, config: dict[str, Any], settings: ExportSettings, sources: Sources
) -> dict[str, bytes]:
    path = settings.tokenizer_path or folder
    files = read_tokenizer_files(path, sources)
    if files.keys().isdisjoint(VOCABULARY_FILES):
        if settings.tokenizer_path:
            raise InputError(f"{path}: no tokenizer here. Check --tokenizer-path.")
        return {}
    if TOKENIZER in files:
        text_config = config.get("text_config") or config
        # Gemma 3 has an added token past its vocabulary, which no text gives.
        parse_tokenizer(path, files[TOKENIZER], text_config.get("vocab_size"), added=False)
    return files


def _generation_config(folder: Path, config: dict[str, Any], sources: Sources) -> dict[str, Any]:
    if (path := folder / "generation_config.json").is_file():
        return sources.read_mapping(path)
    both = (config.get("text_config") or {}) | config
    return {key: both.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
