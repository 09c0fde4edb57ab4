"""torchtitan's forward pass, over its own names and layout: the gate's reference.

It uses neither the table of names nor the permutation, so a mistake there cannot cancel out.
The checkpoint has no settings, so the numbers are those of the release's config.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tensorkiln.checkpoints.readers.stored import Weight
from tensorkiln.checkpoints.readers.tensors import rounded


def forward(written: dict[str, Any], stored: dict[str, Weight], dtype: str, ids: Tensor) -> Tensor:
    config = AutoConfig.for_model(**written)
    weights = {name.replace("qkv_linear.", ""): one for name, one in stored.items()}
    turns = _turns(config, ids.shape[1])

    def weight(name: str) -> Tensor:
        return rounded(weights[f"{name}.weight"], dtype)

    def project(x: Tensor, name: str) -> Tensor:
        return linear(x, weight(name).flatten(0, -2))

    def norm(x: Tensor, name: str) -> Tensor:
        return rms_norm(x, x.shape[-1:], weight(name), config.rms_norm_eps)

    def rotate(x: Tensor) -> Tensor:
        if config.model_type == "llama":
            pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
            return torch.view_as_real(pairs * turns).flatten(-2)
        turned = torch.complex(*x.chunk(2, dim=-1)) * turns
        return torch.cat([turned.real, turned.imag], dim=-1)

    def attention(x: Tensor, name: str) -> Tensor:
        if f"{name}.wqkv.weight" in weights:
            groups = (config.num_key_value_heads, -1, config.head_dim)
            fused = project(x, f"{name}.wqkv").unflatten(-1, groups)
            q, k, v = fused[..., :-2, :].flatten(2, 3), fused[..., -2, :], fused[..., -1, :]
        else:
            heads = (-1, config.head_dim)
            q, k, v = (project(x, f"{name}.w{one}").unflatten(-1, heads) for one in "qkv")
        if f"{name}.q_norm.weight" in weights:
            q, k = norm(q, f"{name}.q_norm"), norm(k, f"{name}.k_norm")
        q, k, v = (one.transpose(1, 2) for one in (rotate(q), rotate(k), v))
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return project(mixed.transpose(1, 2).flatten(2), f"{name}.wo")

    def feed_forward(x: Tensor, name: str) -> Tensor:
        if f"{name}.w13.weight" in weights:
            gate, up = project(x, f"{name}.w13").chunk(2, dim=-1)
        else:
            gate, up = project(x, f"{name}.w1"), project(x, f"{name}.w3")
        return project(silu(gate) * up, f"{name}.w2")

    x = weight("tok_embeddings")[ids]
    for layer in (f"layers.{number}" for number in range(config.num_hidden_layers)):
        x = x + attention(norm(x, f"{layer}.attention_norm"), f"{layer}.attention")
        x = x + feed_forward(norm(x, f"{layer}.ffn_norm"), f"{layer}.feed_forward")
    head = next(n for n in ("lm_head", "output", "tok_embeddings") if f"{n}.weight" in weights)
    return project(norm(x, "norm"), head)


def _turns(config: Any, length: int) -> Tensor:
    """Complex factors [tokens, 1, half a head]."""
    rope, width = config.rope_parameters, config.head_dim
    rates, size = rope["rope_theta"] ** (-torch.arange(0, width, 2) / width), 1.0
    if rope["rope_type"] != "default":
        rates, size = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.arange(length)[:, None, None] * rates
    return torch.polar(torch.full_like(angles, size), angles)
