"""What the engine can serve, and how it is set up for that. No model and no torch."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorkiln.core.errors import InputError
from tensorkiln.core.ranks import local_rank, local_world_size
from tensorkiln.text.model_files import ModelFiles
from tensorkiln.text.recipes.recipe import Recipe
from tensorkiln.text.settings import EmbedSettings
from tensorkiln.weights.files import has_usual_name

# These act before or after the forward pass. A field that a recipe gains is refused until listed.
_SERVED_FIELDS = {
    *("template", "template_arguments", "system", "clean", "max_length", "truncate"),
    *(
        "special_tokens",
        "drop_tokens",
        "subfolder",
        "store_dtype",
        "chat_template",
        "content_parts",
    ),
}
_WITH_POOLED_OUTPUT = {"pooling", "lower_case"}  # no flags, and refused along with it
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# Room for the one new token, and for the few that the scheduler keeps back.
_SPARE_TOKENS = 16
_MAX_PREFILL_TOKENS = 4096  # a longer prompt goes through alone
# A CUDA build of torch brings NCCL, and several ranks would try it even on a CPU.
CPU_ENVIRONMENT = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_NCCL_SO_PATH": os.devnull}


def require_servable(settings: EmbedSettings, recipe: Recipe, config: dict[str, Any]) -> None:
    """`config` is the content of config.json."""
    if recipe.conversations:
        raise InputError(
            "--backend sglang does not take conversations. Use --backend transformers."
        )
    unserved = [
        f"--{name.replace('_', '-')} {value}"
        for name, value in recipe.identity().items()
        if name not in _SERVED_FIELDS and name not in _WITH_POOLED_OUTPUT
    ]
    if unserved:
        name = f"the recipe {settings.recipe}" if isinstance(settings.recipe, str) else "a recipe"
        raise InputError(
            f"SGLang cannot serve {name} with {' and '.join(unserved)}: it gives only the last "
            "hidden state of unpadded prompts. Use --backend transformers."
        )
    architecture = str((config.get("architectures") or ["no named architecture"])[0])
    if config.get("is_encoder_decoder") or not architecture.endswith(_GENERATING):
        raise InputError(
            f"SGLang cannot serve {settings.model} ({architecture}): it gives hidden states only "
            "for decoder-only language models. Use --backend transformers."
        )
    heads = (config.get("text_config") or config).get("num_attention_heads")
    if heads and heads % settings.tp_size:
        raise InputError(
            f"--tp-size {settings.tp_size} does not divide the {heads} attention heads of "
            f"{settings.model}. Choose a size that does."
        )


def require_usual_weights(model: str, files: ModelFiles) -> None:
    """The engine is given only the folder, and finds the weights by itself."""
    if not has_usual_name(file := files.weight_index or files.weights[0]):
        raise InputError(
            f"SGLang cannot be told to load {file} of {model}. Use --backend transformers."
        )


@dataclass(frozen=True)
class Placement:
    device: str
    first_gpu: int = 0


def place(settings: EmbedSettings, gpus: int) -> Placement:
    """`gpus` is what the engine's own torch sees. Under torchrun, each rank gets its own."""
    if settings.device == "cpu" or (settings.device == "auto" and not gpus):
        return Placement("cpu")
    if not gpus:
        raise InputError(
            "--device cuda: the engine's torch sees no GPU. Check the driver, or use --device cpu."
        )
    if (needed := local_world_size() * settings.tp_size) > gpus:
        raise InputError(
            f"--tp-size {settings.tp_size} for each process makes {needed} GPUs, and this node "
            f"has {gpus}. Lower it, or the number of processes."
        )
    return Placement("cuda", local_rank() * settings.tp_size)


def engine_arguments(
    folder: Path, placement: Placement, dtype: str, tp_size: int, most_tokens: int
) -> dict[str, Any]:
    """For `sglang.Engine`. `most_tokens` is the most that one request holds."""
    arguments = {
        "model_path": str(folder),
        "device": placement.device,
        "base_gpu_id": placement.first_gpu,
        "tp_size": tp_size,
        "dtype": dtype,
        "enable_return_hidden_states": True,
        # With either of these on, some of a prompt's rows are silently left out.
        "disable_radix_cache": True,
        "chunked_prefill_size": -1,
        "skip_tokenizer_init": True,
        # For a model that also takes images, it would still look for a processor.
        "enable_multimodal": False,
        "grammar_backend": "none",
        # The engine holds back 1.5 MB of a GPU for each of these.
        "max_prefill_tokens": min(most_tokens, _MAX_PREFILL_TOKENS),
        "cuda_graph_backend_decode": "disabled",
        "cuda_graph_backend_prefill": "disabled",
        "host": "127.0.0.1",
        # Unused, as the ranks meet through a file. Left open, it is sought on every interface.
        "nccl_port": 0,
    }
    if placement.device == "cpu":
        arguments |= {
            "attention_backend": "torch_native",
            "disable_custom_all_reduce": True,
            # By default its cache takes most of the machine's memory.
            "max_total_tokens": most_tokens + _SPARE_TOKENS,
        }
    return arguments


def requests(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """The numbers of the sequences that have tokens, in groups of at most `budget` tokens."""
    group: list[int] = []
    tokens = 0
    for number, length in enumerate(lengths):
        if length and group and tokens + length > budget:
            yield group
            group, tokens = [], 0
        if length:
            group.append(number)
            tokens += length
    if group:
        yield group
