"""torchtitan's Llama and Qwen3: their names, their fused tensors, and Llama's order for RoPE."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.checkpoints.export import ReferenceLogits
from tensorkiln.checkpoints.readers.stored import DerivedTensor, Weight, stored_in
from tensorkiln.core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

_NAMES = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "lm_head": "lm_head",
    "output": "lm_head",
}
_LAYER_NAMES = {
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
# Llama rotates neighbouring pairs there, and the two halves of a head in transformers.
_PERMUTED = {"llama": ("attention.wq", "attention.wk"), "qwen3": ()}
_LAYER = re.compile(r"layers\.(?P<number>\d+)\.(?P<part>.+)\.weight")
_BUFFER = re.compile(r"(.*\.)?(freqs_cis|rope_cache|rope\.cache)")


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    width: int


def applies(weights: dict[str, Weight]) -> bool:
    return "tok_embeddings.weight" in weights


def rename(
    path: Path, config: dict[str, Any], weights: dict[str, Weight]
) -> tuple[dict[str, Weight], list[str]]:
    """Also gives the keys of the buffers. A name that no table has stays, for the gate to name."""
    heads, renamed, buffers = _heads(path, config), {}, []
    for name, weight in weights.items():
        if _BUFFER.fullmatch(name):
            buffers += [stored.key for stored in stored_in([weight])]
        elif layer := _LAYER.fullmatch(name):
            for part, piece in _split(
                path, layer["part"].replace("qkv_linear.", ""), weight, heads
            ):
                if part in _PERMUTED[config["model_type"]]:
                    _require_rows(path, piece, heads.width)
                    piece = _derived(piece, piece.shape, partial(_halves_apart, width=heads.width))
                new = f"model.layers.{layer['number']}.{_LAYER_NAMES.get(part)}.weight"
                renamed[new if part in _LAYER_NAMES else name] = piece
        else:
            stem = name.removesuffix(".weight")
            renamed[f"{_NAMES[stem]}.weight" if stem in _NAMES else name] = weight
    return renamed, buffers


def reference(
    path: Path, config: dict[str, Any], weights: dict[str, Weight], dtype: str
) -> ReferenceLogits:
    def logits(ids: "Tensor", _: list[int]) -> "Tensor":
        from tensorkiln.checkpoints.mapping.torchtitan_reference import forward

        return forward(config, weights, dtype, ids)

    return logits


def _heads(path: Path, config: dict[str, Any]) -> Heads:
    if config.get("model_type") not in _PERMUTED:
        raise InputError(
            f"The checkpoint has torchtitan's names, and {path} is not for Llama or dense Qwen3. "
            "Only those are mapped. Check --hf-config, or export the model with torchtitan."
        )
    try:
        queries = int(config["num_attention_heads"])
        width = int(config.get("head_dim") or config["hidden_size"] // queries)
        return Heads(queries, int(config.get("num_key_value_heads") or queries), width)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"{path} needs num_attention_heads and hidden_size. Add them.") from error


def _split(path: Path, part: str, fused: Weight, heads: Heads) -> Iterator[tuple[str, Weight]]:
    """Its rows are groups, and each group has a range for each of the tensors."""
    width = fused.shape[-1]
    if part == "feed_forward.w13":
        # torchtitan has also had the two interleaved, and the reference would not notice.
        if fused.shape[:-2] != (2,):
            raise InputError(
                f"{fused.key} is {list(fused.shape)}, and only [2, hidden, width] says which rows "
                "are the gate's. Export the model with torchtitan."
            )
        groups, sizes = 1, dict.fromkeys(("feed_forward.w1", "feed_forward.w3"), fused.shape[1])
    elif part == "attention.wqkv":
        groups, sizes = heads.keys, {"attention.wq": heads.queries // heads.keys * heads.width}
        sizes |= dict.fromkeys(("attention.wk", "attention.wv"), heads.width)
    else:
        yield part, fused
        return
    if prod(fused.shape[:-1]) != groups * sum(sizes.values()):
        raise _misfit(path, fused)
    start = 0
    for name, size in sizes.items():
        rows = partial(_rows, groups=groups, start=start, size=size)
        yield name, _derived(fused, (groups * size, width), rows)
        start += size


def _require_rows(path: Path, weight: Weight, head_width: int) -> None:
    if len(weight.shape) != 2 or weight.shape[0] % head_width or head_width % 2:
        raise _misfit(path, weight)


def _misfit(path: Path, weight: Weight) -> InputError:
    return InputError(
        f"{weight.key} is {list(weight.shape)}, which does not fit the heads in {path}. Use the "
        "config of the model that was trained."
    )


def _rows(fused: "Tensor", groups: int, start: int, size: int) -> "Tensor":
    return fused.view(groups, -1, fused.shape[-1])[:, start : start + size].flatten(0, 1)


def _halves_apart(weight: "Tensor", width: int) -> "Tensor":
    return weight.reshape(-1, width // 2, 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)


def _derived(
    source: Weight, shape: tuple[int, ...], change: Callable[["Tensor"], "Tensor"]
) -> DerivedTensor:
    def compute() -> "Tensor":
        from tensorkiln.checkpoints.readers.tensors import read_tensor

        return change(read_tensor(source, "float32"))

    return DerivedTensor(source.key, source.dtype, shape, (source,), compute)
