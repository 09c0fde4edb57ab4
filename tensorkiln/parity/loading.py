"""Loading a user's model, so that none of its files stays mapped and no weight goes unnamed."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tensorkiln.compute.kernels import hide_kernels_from_transformers
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.headers import read_header
from tensorkiln.core.files.signatures import HEAD_BYTES, describe
from tensorkiln.core.fingerprint import require_unchanged, stamp_before_reading
from tensorkiln.core.hub import ModelSource, find_model
from tensorkiln.core.progress import log
from tensorkiln.core.wording import first_line, some
from tensorkiln.parity.pretrained import DEFAULT_PROMPT, PretrainedDecoder
from tensorkiln.parity.weights import unused_weights

hide_kernels_from_transformers()

# In the order in which transformers looks for them, with what each holds.
_WEIGHTS = {
    "model.safetensors": ("a safetensors file",),
    "pytorch_model.bin": ("a zip archive", "a pickle"),
}
_TOKENIZERS = {"tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json"}


def load(name: str, dtype: str) -> PretrainedDecoder:
    """`name` is a folder, or a model on the Hugging Face Hub."""
    source = find_model(name)
    found: dict[str, Any] = {"revision": source.commit, "trust_remote_code": False}
    files = _weight_files(source)
    stamps = {path: stamp_before_reading(path) for path in files}
    try:
        model, report, given = _load_model(source, files, getattr(torch, dtype), found)
    except Exception as error:  # transformers, the hub and safetensors each raise their own
        reason = first_line(error)
        raise InputError(f"{name} does not load as a causal language model: {reason}") from error
    finally:
        for path, stamp in stamps.items():
            require_unchanged(path, stamp)
    if unset := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise InputError(
            f"{name} has no weights of the right shape for {some(unset)}, so they would be random. "
            "Check that its config.json describes its weights."
        )
    if unused := sorted({*report["unexpected_keys"], *unused_weights(model, given)}):
        log.warning("%s does not use these weights: %s.", type(model).__name__, some(unused))
    if "adapter_config.json" in source.files and not find_spec("peft"):
        log.warning("The adapter in %s is not used. Install peft to check the model with it.", name)
    return PretrainedDecoder(model, _tokenizer(source, found))


def _weight_files(source: ModelSource) -> list[Path]:
    """Empty where there are none by the usual names, which transformers then explains."""
    for name, expected in _WEIGHTS.items():
        if name in source.files:
            parts = {name}
        elif (index := f"{name}.index.json") in source.files:
            places = source.json(index).get("weight_map")
            parts = set(map(str, places.values())) if isinstance(places, dict) else set()
        else:
            continue
        paths = [source.path(part) for part in sorted(parts)]
        for path in paths:
            if not path.is_file():
                raise InputError(f"{path} is missing. Finish copying the model, and run again.")
            with path.open("rb") as file:
                content = describe(file.read(HEAD_BYTES))
            if content and content.name not in expected:
                raise InputError(f"{path} is {content.name}. {content.remedy or 'Restore it.'}")
        return paths
    return []


def _load_model(
    source: ModelSource, files: list[Path], dtype: torch.dtype, found: dict[str, Any]
) -> tuple[Any, dict[str, Any], list[str]]:
    """The model, the loader's report, and the names in the files."""
    loader: Any = AutoModelForCausalLM
    options = {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    if not any(path.suffix == ".bin" for path in files):
        # Were a mapped file overwritten, the process would die.
        model, report = loader.from_pretrained(source.name, disable_mmap=True, **options, **found)
        headers = filter(None, map(read_header, files))
        return model, report, [name for header in headers for name in header.tensors]

    # transformers maps these whatever it is told.
    state: dict[str, torch.Tensor] = {}
    for path in files:
        state |= torch.load(path, map_location="cpu", weights_only=True)
    config = AutoConfig.from_pretrained(source.name, **found)
    with torch.device("meta"):
        shell = loader.from_config(config, trust_remote_code=False)
    given = list(state)
    model, report = type(shell).from_pretrained(
        None, config=shell.config, state_dict=state, **options
    )
    if "generation_config.json" in source.files:
        model.generation_config = GenerationConfig.from_pretrained(
            source.name, revision=source.commit or "main"
        )
    return model, report, given


def _tokenizer(source: ModelSource, found: dict[str, Any]) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(source.name, **found)
    except Exception as error:  # tokenizers raises plain `Exception`
        if not _TOKENIZERS.isdisjoint(source.files):
            log.warning("The tokenizer in %s is not used: %s.", source.name, first_line(error))
        return None
    # Without files, some families give a tokenizer that has special tokens and nothing else.
    return tokenizer if tokenizer.encode(DEFAULT_PROMPT, add_special_tokens=False) else None
