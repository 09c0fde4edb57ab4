"""The tokenizer of an HRM-Text run, with the run's own bos and eos."""

import os
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

from tensorkiln.checkpoints.export import json_file
from tensorkiln.checkpoints.hrm.settings import METADATA, RunSettings
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.checkpoints.sources import SourceFiles
from tensorkiln.checkpoints.tokenizer import (
    CHAT_TEMPLATE,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    parse_tokenizer,
    read_tokenizer_files,
)
from tensorkiln.core.errors import InputError
from tensorkiln.core.wording import some

# These would make transformers build another tokenizer than tokenizer.json describes.
_NOT_CARRIED = {"add_bos_token", "add_eos_token", "add_prefix_space", "auto_map", "name_or_path"}


def export_tokenizer(
    folder: Path, run: RunSettings, settings: ExportSettings, sources: SourceFiles
) -> tuple[dict[str, bytes], dict[str, int], list[int]]:
    """The files, the special ids for the configs, and a prompt in the run's format."""
    info = run.tokenizer_info
    path = settings.tokenizer_path or _recorded_path(folder, info.tokenizer_path)
    found = read_tokenizer_files(path, sources)
    if TOKENIZER not in found:
        raise InputError(f"{path}: no {TOKENIZER} here. Give --tokenizer-path it or its folder.")
    tokenizer = parse_tokenizer(path, found[TOKENIZER], run.vocab_size)
    special = [info.boq, info.eoq, info.eoa, *info.condition_mapping.values()]
    if lacking := [token for token in special if tokenizer.token_to_id(token) is None]:
        raise InputError(
            f"{path} lacks the run's special tokens {some(lacking)}. "
            "Give --tokenizer-path the tokenizer that the run was trained with."
        )

    config: dict[str, Any] = {}
    for name in (SPECIAL_TOKENS, TOKENIZER_CONFIG):
        if name in found:
            config |= sources.read_mapping((path if path.is_dir() else path.parent) / name)
    config = {key: value for key, value in config.items() if key not in _NOT_CARRIED}
    pad = config.get("pad_token") or (tokenizer.padding or {}).get("pad_token")
    pad = pad.get("content") if isinstance(pad, dict) else pad
    config |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": info.boq,
        "eos_token": info.eoa,
        "pad_token": pad,
        "model_max_length": run.max_seq_len,
    }
    files = {
        TOKENIZER: found[TOKENIZER].removeprefix(BOM_UTF8),
        TOKENIZER_CONFIG: json_file(config),
        **{name: found[name] for name in found.keys() & {CHAT_TEMPLATE}},
    }
    token_ids = {
        "bos_token_id": tokenizer.token_to_id(info.boq),
        "eos_token_id": tokenizer.token_to_id(info.eoa),
        "pad_token_id": tokenizer.token_to_id(pad or "") or 0,
    }
    tokenizer.no_padding()
    question = f"{info.boq}{info.condition_mapping.get('direct', '')}2026{info.eoq}"
    return files, token_ids, tokenizer.encode(question, add_special_tokens=False).ids


def _recorded_path(folder: Path, recorded: str | None) -> Path:
    for path in (folder / recorded, Path(recorded)) if recorded else ():
        if os.path.exists(path):
            return path
    # No check can tell the right tokenizer from a similar one, so we suggest and never guess.
    nearby = [*folder.glob(TOKENIZER), *folder.glob(f"*/{TOKENIZER}")]
    raise InputError(
        f"{folder / METADATA} names the tokenizer {recorded!r}, which is not there. "
        "Pass --tokenizer-path" + (f", perhaps {nearby[0]}" if nearby else ".")
    )
