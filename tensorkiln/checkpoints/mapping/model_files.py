"""The configs and the tokenizer of a release: where they are found, and what is taken."""

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from tensorkiln.checkpoints.export import DIFFUSERS_CLASS, json_file
from tensorkiln.checkpoints.runs.places import config_places, surroundings
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.checkpoints.sources import SourceFiles, is_present, names_in
from tensorkiln.checkpoints.tokenizer import (
    PROCESSOR_FILES,
    TOKENIZER,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    parse_tokenizer,
    read_tokenizer_files,
)
from tensorkiln.core.errors import InputError
from tensorkiln.core.hub import PIPELINE_INDEX
from tensorkiln.core.settings import invalid_fields
from tensorkiln.core.wording import listing, some

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
SMALL_FILES = (CONFIG, GENERATION_CONFIG, *TOKENIZER_FILES, *PROCESSOR_FILES)
# What a model's folder holds beside documentation.
_MODEL_FILE = re.compile(
    r"[^.].*\.(py|json|jinja|model|tiktoken|safetensors|bin|pt|gguf)|additional_chat_templates"
)
_GENERATION_DEFAULTS: dict[str, object] = {
    **dict.fromkeys(["decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id"]),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens"]),
    **dict.fromkeys(["max_new_tokens", "min_new_tokens", "stop_strings", "sequence_bias"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "min_p", "top_h", "penalty_alpha"]),
    **dict.fromkeys(["do_sample", "early_stopping", "remove_invalid_values"], False),
    **dict.fromkeys(["min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "diversity_penalty"], 0),
    **dict.fromkeys(["temperature", "top_p", "typical_p", "guidance_scale"], 1),
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences"], 1),
    **dict.fromkeys(["repetition_penalty", "encoder_repetition_penalty", "length_penalty"], 1),
    "top_k": 50,
    "max_length": 20,
}
_NEVER_GENERATING = ("Classification", "MaskedLM", "MultipleChoice", "EncoderModel")


class _Config(BaseModel, strict=True):
    """The keys that are read before transformers sees the file."""

    architectures: list[str] | None = None
    vocab_size: int | None = None
    text_config: "_Config | None" = None


def read_config(
    folder: Path, settings: ExportSettings, sources: SourceFiles, base: Path | None
) -> tuple[Path, dict[str, Any]]:
    """`base` is the folder that a LoRA names as its model."""
    if settings.hf_config is None:
        for place in (*config_places(folder), *filter(None, [base])):
            # A run's own settings are often called config.json too.
            if (path := sources.first([place / CONFIG])) and _is_a_model(
                sources.read_mapping(path)
            ):
                break
        else:
            raise InputError(
                f"{folder} has no model config beside it. Add --hf-config with the folder of the "
                "model that was trained."
            )
    else:
        path = given_config(settings.hf_config)
        if not is_present(path):
            raise InputError(
                f"{path} is missing. Give --hf-config a folder with the model's config."
            )
    config = sources.read_mapping(path)
    if not _is_a_model(config):
        raise InputError(
            f"{path} has no model_type. Give --hf-config the config of a transformers or diffusers "
            "model."
        )
    try:
        _Config.model_validate(config)
    except ValidationError as error:
        raise InputError(listing(f"{path} needs correcting:", invalid_fields(error))) from error
    return path, config


def given_config(path: Path) -> Path:
    """A diffusers pipeline stands for its denoiser."""
    if (path / PIPELINE_INDEX).is_file():
        path /= "unet" if (path / "unet").is_dir() else "transformer"
    return path if path.is_file() else path / CONFIG


def _is_a_model(config: dict[str, Any]) -> bool:
    return "model_type" in config or DIFFUSERS_CLASS in config


def release_files(
    folder: Path, path: Path, config: dict[str, Any], settings: ExportSettings, sources: SourceFiles
) -> tuple[dict[str, bytes], list[str]]:
    """The small files, and the notes. `config` was read from `path`, and has its dtype."""
    config = {k: v for k, v in config.items() if k not in ("torch_dtype", "_name_or_path")}
    notes = []
    if DIFFUSERS_CLASS in config:
        config[DIFFUSERS_CLASS] = str(config[DIFFUSERS_CLASS]).removeprefix("FSDP")
        del config["dtype"]
        files = {CONFIG: json_file(config)}
        if settings.tokenizer_path:
            notes.append("--tokenizer-path is not used: a diffusers model has no tokenizer.")
        return files, notes

    if classes := config.get("architectures"):  # FSDP2 renames the class of what it wraps
        config["architectures"] = [name.removeprefix("FSDP") for name in classes]
    in_run = [place / name for place in surroundings(folder) for name in VOCABULARY_FILES]
    named = settings.hf_config or settings.tokenizer_path
    beside = path if named else sources.first(in_run) or path
    files = _tokenizer(beside.parent, config, settings, sources)
    if not files:
        notes.append(f"There is no tokenizer beside {path.name}; --tokenizer-path adds one.")
    own = next((file.parent for file in in_run if file.is_file()), None)
    if own and not settings.tokenizer_path and not own.samefile(beside.parent):
        notes.append(f"The tokenizer in {own.name} is not used; --tokenizer-path takes it.")
    files |= sources.read_present(path.parent, PROCESSOR_FILES)
    files[CONFIG] = json_file(config)
    if (generation := _generation_config(path.parent, config, sources)) is not None:
        files[GENERATION_CONFIG] = json_file(generation)
    others = names_in(settings.hf_config) if settings.hf_config else []
    unread = [n for n in others if not sources.has_read(path.parent / n) and n not in files]
    if left_out := list(filter(_MODEL_FILE.fullmatch, unread)):
        notes.append(f"The release does not take {some(left_out, 20)} from --hf-config.")
    return files, notes


def _tokenizer(
    folder: Path, config: dict[str, Any], settings: ExportSettings, sources: SourceFiles
) -> dict[str, bytes]:
    path = settings.tokenizer_path or folder
    files = read_tokenizer_files(path, sources)
    if files.keys().isdisjoint(VOCABULARY_FILES):
        if settings.tokenizer_path:
            raise InputError(f"{path}: no tokenizer here. Check --tokenizer-path.")
        return {}
    if TOKENIZER in files:
        text_config = config.get("text_config") or config
        # The gate judges the added tokens, some of which may do no harm.
        parse_tokenizer(path, files[TOKENIZER], text_config.get("vocab_size"), added=False)
    return files


def _generation_config(
    folder: Path, config: dict[str, Any], sources: SourceFiles
) -> dict[str, Any] | None:
    if path := sources.first([folder / GENERATION_CONFIG]):
        return sources.read_mapping(path)
    both = (config.get("text_config") or {}) | config
    [name, *_] = config.get("architectures") or [""]
    if not name.endswith(_NEVER_GENERATING) and any(
        both.get(key) not in (None, usual) for key, usual in _GENERATION_DEFAULTS.items()
    ):
        return None  # transformers reads them from config.json only where this file is absent
    return {key: both.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
