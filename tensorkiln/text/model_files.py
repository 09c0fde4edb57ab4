"""The files of a text encoder and its tokenizer: finding, fingerprinting and opening them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from tensorkiln.core.errors import InputError
from tensorkiln.core.fingerprint import Digests, digest_json
from tensorkiln.core.hub import ModelSource, require_text
from tensorkiln.core.wording import suggestion
from tensorkiln.weights.files import find_weights, loading, require_no_adapter

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model")
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    "chat_template.jinja",
)
# Only some families of tokenizers have these.
_TOKENIZER_EXTRAS = (
    *("*.spm", "*.codes", "*.tokenizer", "dict.txt", "tokenizer.*.json", "*_vocab.json"),
    *("vocab-*.json", "word_*.json", "normalizer.json", "emoji.json", "byte_maps.json"),
)
# Saving a model again rewrites these, and none of them reaches a hidden state.
_INCIDENTAL_CONFIG_KEYS = {"transformers_version", "_name_or_path", "use_cache"}


@dataclass(frozen=True)
class ModelFiles:
    """Paths within the source."""

    tokenizer: list[str]
    config: str
    weights: list[str]
    weight_index: str | None
    tokenizer_extras: list[str] = field(default_factory=list)
    pooling_weights: list[str] = field(default_factory=list)

    @property
    def encoder_folder(self) -> str:
        """With its slash, or empty for the root."""
        return self.config.removesuffix("config.json")

    @property
    def tokenizer_folder(self) -> str:
        return self.encoder_folder.replace("text_encoder", "tokenizer")


def find_model_files(source: ModelSource, subfolder: str | None = None) -> ModelFiles:
    encoder = f"{subfolder or 'text_encoder'}/"
    if f"{encoder}config.json" in source.files:
        tokenizer = encoder.replace("text_encoder", "tokenizer")
    elif "config.json" in source.files:  # the encoder on its own
        encoder = tokenizer = ""
    else:
        require_no_adapter(source, "")
        raise InputError(
            f"{source.name} has neither config.json nor {encoder}config.json. Give a model "
            "folder, or a pipeline folder that has this recipe's tokenizer and encoder. A training "
            "run has to go through `tensorkiln convert` first."
            + suggestion(subfolder, encoder_folders(source) if subfolder else [])
        )
    if not _matching(source, tokenizer, _VOCABULARIES):
        raise InputError(
            f"{source.name} has no tokenizer ({tokenizer}tokenizer.json). Save one there."
        )
    require_no_adapter(source, encoder)
    config = f"{encoder}config.json"
    return ModelFiles(
        _matching(source, tokenizer, _TOKENIZER_FILES),
        config,
        *find_weights(source, encoder, source.json(config)),
        tokenizer_extras=_matching(source, tokenizer, _TOKENIZER_EXTRAS),
    )


def encoder_folders(source: ModelSource) -> list[str]:
    """A pipeline's folders that hold a text encoder."""
    folders = (re.fullmatch(r"(text_encoder\w*)/config\.json", file) for file in source.files)
    return [folder[1] for folder in folders if folder]


def fingerprint(source: ModelSource, files: ModelFiles, digests: Digests) -> dict[str, str]:
    """By content alone: a copy, a move or a download of the same model is the same model."""

    def by_name(names: list[str]) -> str:
        return digest_json({Path(file).name: digests.of(source.path(file)) for file in names})

    def in_order(names: list[str]) -> str:
        return digest_json([source.sha256(file, digests) for file in names])

    config = source.json(files.config)
    found = {
        "tokenizer": by_name(files.tokenizer),
        "config": digest_json(
            {key: config[key] for key in config.keys() - _INCIDENTAL_CONFIG_KEYS}
        ),
        "weights": in_order(files.weights),
    }
    if files.tokenizer_extras:
        found["tokenizer_extras"] = by_name(files.tokenizer_extras)
    if files.pooling_weights:
        found["pooling_weights"] = in_order(files.pooling_weights)
    return found


def open_tokenizer(
    source: ModelSource, files: ModelFiles, *, by_name: bool = True
) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    folder = _fetched(source, [*files.tokenizer, *files.tokenizer_extras])
    names = {Path(file).name for file in files.tokenizer}
    # Beside tokenizer.json no other vocabulary is read, and clones often leave those unfetched.
    spare = ("merges.txt", *_VOCABULARIES[1:]) if "tokenizer.json" in names else ()
    for name in sorted(names):
        if not any(map(Path(name).match, spare)):
            require_text(folder / name)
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
    return (encoder if isinstance(encoder, PreTrainedConfig) else config).get_text_config()


def weights_folder(source: ModelSource, files: ModelFiles) -> Path:
    return _fetched(source, [files.config, *filter(None, [files.weight_index]), *files.weights])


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
