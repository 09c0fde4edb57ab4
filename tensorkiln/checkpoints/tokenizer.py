"""A run's tokenizer: checked against the model, and copied without transformers."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tensorkiln.checkpoints.sources import SourceFiles, misnamed
from tensorkiln.core.errors import InputError

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
VOCABULARY_FILES = (
    TOKENIZER,
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
)
_SIDE_FILES = (TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE, "added_tokens.json", "merges.txt")
TOKENIZER_FILES = (*VOCABULARY_FILES, *_SIDE_FILES)
PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "chat_template.json",
)


def read_tokenizer_files(path: Path, sources: SourceFiles) -> dict[str, bytes]:
    """`path` is a folder, or the tokenizer.json in one."""
    if path.is_file() and path.name != TOKENIZER:  # its neighbours belong to something else
        return {TOKENIZER: sources.read(path)}
    folder = path.parent if path.is_file() else path
    return sources.read_present(folder, TOKENIZER_FILES)


def parse_tokenizer(
    path: Path, content: bytes, vocabulary_size: int | None, *, added: bool = True
) -> Any:
    """With `added`, the added tokens too must be within the vocabulary."""
    try:
        tokenizer = Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # the library raises plain `Exception`
        fault = f"{path} is not a usable tokenizer: {error}. Give --tokenizer-path another."
        raise InputError(misnamed(path if path.is_file() else path / TOKENIZER) or fault) from error
    highest = max(tokenizer.get_vocab(with_added_tokens=added).values(), default=0)
    if vocabulary_size is not None and highest >= vocabulary_size:
        raise InputError(
            f"{path}: the tokenizer has ids up to {highest:,}, past the model's vocabulary of "
            f"{vocabulary_size:,}. Give --tokenizer-path the one that the run was trained with."
        )
    return tokenizer
