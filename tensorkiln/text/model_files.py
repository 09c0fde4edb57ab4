"""The files of a text encoder and its tokenizer: finding, fingerprinting and opening them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.fingerprint import Digests, digest_json
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.wording import first_line

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model")
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    "chat_template.jinja",
)
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# Saving a model again rewrites these, and none of them reaches a hidden state.
_INCIDENTAL_CONFIG_KEYS = {"transformers_version", "_name_or_path", "use_cache"}


@dataclass(frozen=True)
class ModelFiles:
    """Paths within the source."""

    tokenizer: list[str]
    config: str
    weights: list[str]
    weight_index: str | None


def find_model_files(source: ModelSource, subfolder: str | None = None) -> ModelFiles:
    encoder = f"{subfolder or 'text_encoder'}/"
    if f"{encoder}config.json" in source.files:
        tokenizer = encoder.replace("text_encoder", "tokenizer")
    elif "config.json" in source.files:  # the encoder on its own
        encoder = tokenizer = ""
    else:
        raise InputError(
            f"{source.name} has neither config.json nor {encoder}config.json. Give a model "
            "folder, or a pipeline folder that has this recipe's tokenizer and encoder."
        )
    if not _matching(source, tokenizer, _VOCABULARIES):
        raise InputError(
            f"{source.name} has no tokenizer ({tokenizer}tokenizer.json). Save one there."
        )
    if f"{encoder}adapter_config.json" in source.files:
        # transformers applies it or not, by whether peft happens to be installed.
        raise InputError(
            f"{source.name} has an adapter ({encoder}adapter_config.json). Merge it into the "
            "weights with peft's merge_and_unload, and give the folder that you save that in."
        )
    found = _matching(source, tokenizer, _TOKENIZER_FILES), f"{encoder}config.json"
    for name in _WEIGHTS:
        if encoder + name in source.files:
            return ModelFiles(*found, [encoder + name], None)
        if (index := f"{encoder}{name}.index.json") in source.files:
            parts = sorted(set(source.json(index).get("weight_map", {}).values()))
            return ModelFiles(*found, [encoder + part for part in parts], index)
    raise InputError(f"{source.name} has no weights ({encoder}{_WEIGHTS[0]}). Save them there.")


def fingerprint(source: ModelSource, files: ModelFiles, digests: Digests) -> dict[str, str]:
    """By content alone: a copy, a move or a download of the same model is the same model."""
    config = source.json(files.config)
    tokenizer = {Path(file).name: digests.of(source.path(file)) for file in files.tokenizer}
    return {
        "tokenizer": digest_json(tokenizer),
        "config": digest_json(
            {key: config[key] for key in config.keys() - _INCIDENTAL_CONFIG_KEYS}
        ),
        "weights": digest_json([source.sha256(file, digests) for file in files.weights]),
    }


def open_tokenizer(
    source: ModelSource, files: ModelFiles, *, by_name: bool = True
) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    folder = _fetched(source, files.tokenizer)
    names = {Path(file).name for file in files.tokenizer}
    if names.isdisjoint(_VOCABULARIES) and not find_spec("sentencepiece"):
        raise InputError(
            f"The tokenizer in {folder} is a SentencePiece model, with no tokenizer.json. "
            "Install its reader: pip install sentencepiece protobuf."
        )
    config = None
    if by_name and _has_hub_name(source, files):
        # transformers corrects some tokenizers by their hub name, which a folder does not have.
        config = open_config(source, files)
        config.name_or_path = source.name
    with loading(f"the tokenizer in {folder}"):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False
        )
    return tokenizer


def is_corrected_by_name(
    tokenizer: PreTrainedTokenizerBase, source: ModelSource, files: ModelFiles
) -> bool:
    """Then the same files in a folder give other tokens."""
    if not _has_hub_name(source, files):
        return False
    return type(open_tokenizer(source, files, by_name=False)) is not type(tokenizer)


def open_config(source: ModelSource, files: ModelFiles) -> PreTrainedConfig:
    from transformers import AutoConfig

    path = source.path(files.config)
    with loading(str(path)):
        config: PreTrainedConfig = AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    return config


def text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """That of the part which reads the text."""
    from transformers import PreTrainedConfig

    encoder = getattr(config, "encoder", None)
    return encoder if isinstance(encoder, PreTrainedConfig) else config.get_text_config()


def weights_folder(source: ModelSource, files: ModelFiles) -> Path:
    return _fetched(source, [files.config, *filter(None, [files.weight_index]), *files.weights])


@contextmanager
def loading(what: str) -> Iterator[None]:
    """transformers raises errors of many kinds for a file that it cannot use."""
    try:
        yield
    except (MemoryError, PermissionError, KilnError):
        raise
    except Exception as error:
        raise InputError(
            f"Could not load {what}: {first_line(error)}.\nCheck that the files are whole, and "
            "that this version of transformers knows the model without its own code."
        ) from error


def _has_hub_name(source: ModelSource, files: ModelFiles) -> bool:
    """An encoder in a pipeline's subfolder has no name of its own."""
    return bool(source.commit) and "/" not in files.config


def _fetched(source: ModelSource, files: list[str]) -> Path:
    paths = [source.path(file) for file in files]
    return paths[0].parent


def _matching(source: ModelSource, folder: str, patterns: tuple[str, ...]) -> list[str]:
    paths = map(PurePosixPath, source.files)
    inside = (path for path in paths if path.parent == PurePosixPath(folder))
    return [str(path) for path in inside if any(map(path.match, patterns))]
