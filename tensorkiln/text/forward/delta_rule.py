"""Qwen3.5's recurrent layer over a pack: a short convolution, and then the gated delta rule."""

from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from tensorkiln.text.forward.context import CHUNK_TOKENS, CURRENT, Context

_NORM_EPSILON = 1e-6
# Such a decay is nothing beside 1, and smaller ones end as denormal numbers, which are slow.
_LEAST_LOG_DECAY = -40.0
# For a longer sequence the layer's own code is faster, since it carries a state.
_MOST_UNROLLED_TOKENS = 1024


def is_gated_delta_net(module: nn.Module) -> bool:
    return type(module).__name__.endswith("GatedDeltaNet") and hasattr(module, "in_proj_qkv")


def lacks_fla(model: nn.Module) -> bool:
    on_gpu = (one.A_log.is_cuda for one in model.modules() if is_gated_delta_net(one))
    return any(on_gpu) and not _has_fla()


def uses_fla(hidden: Tensor) -> bool:
    """flash-linear-attention would compute float32 as TF32."""
    return hidden.is_cuda and hidden.dtype != torch.float32 and _has_fla()


@cache
def _has_fla() -> bool:
    return find_spec("fla") is not None


def gated_delta_net(layer: Any, hidden_states: Tensor, **_: object) -> Tensor:
    """In place of the layer's own `forward`."""
    context, hidden = CURRENT.get(), hidden_states[0]
    context.directions[layer] = True
    known, alone = context.pack.known, len(context.pack.paths) == 1
    if context.computes_prefix:
        context.with_prefix(layer, "hidden", hidden)
    elif alone and len(hidden) > max(_MOST_UNROLLED_TOKENS, known) and not uses_fla(hidden):
        whole: Tensor = type(layer).forward(
            layer, context.with_prefix(layer, "hidden", hidden)[None]
        )
        return whole[:, known:]

    mixed = ACT2FN[layer.activation](_convolve(context, layer, layer.in_proj_qkv(hidden)))
    beta = layer.in_proj_b(hidden).sigmoid()
    rate = functional.softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)
    log_decay = context.with_prefix(layer, "log decay", -layer.A_log.float().exp() * rate)

    rule = _by_sequences if uses_fla(hidden) else _by_blocks
    read = rule(context, layer, mixed, beta, log_decay).to(hidden.dtype)
    gate = layer.in_proj_z(hidden).view(-1, layer.head_v_dim)
    gated = layer.norm(read.view(gate.shape), gate)
    output: Tensor = layer.out_proj(gated.view(1, len(hidden), -1))
    return output


def _convolve(context: Context, layer: Any, new: Tensor) -> Tensor:
    """Each row with its last few ancestors. Summed in float32, as a convolution's kernel does."""
    weights = layer.conv1d.weight[:, 0].T.flip(0).float().contiguous()
    summed: Tensor = new * weights[0]
    for back in range(1, len(weights)):
        summed[back:].addcmul_(new[:-back], weights[back])
    # That is wrong just after a fork or a start, where the rows before are not the ancestors.
    rows, ancestors, exists = context.after_forks(len(weights))
    inputs = context.with_prefix(layer, "projected", new)[ancestors]
    summed[rows] = (inputs.masked_fill_(~exists, 0) * weights).sum(1)
    return summed.to(new.dtype)


def _heads(layer: Any, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values, as `[rows, heads, width]`."""
    query, key, value = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    keys, values = (-1, layer.head_k_dim), (-1, layer.head_v_dim)
    return query.unflatten(-1, keys), key.unflatten(-1, keys), value.unflatten(-1, values)


def _by_sequences(
    context: Context, layer: Any, mixed: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    sequences = context.sequences
    query, key, value = _heads(layer, context.with_prefix(layer, "mixed", mixed)[sequences.rows])
    read: Tensor = chunk_gated_delta_rule(
        query[None],
        key[None],
        value[None],
        g=log_decay[sequences.rows][None],
        beta=context.with_prefix(layer, "beta", beta)[sequences.rows][None],
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=sequences.starts,
        chunk_indices=sequences.chunks,  # without them, each layer waits for the GPU
        chunk_size=CHUNK_TOKENS,
    )[0]
    return read[0, sequences.new_places]


def _by_blocks(
    context: Context, layer: Any, mixed: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    """The recurrence, unrolled, so that no state is carried and no row is repeated.

    With d(i, j) the decay from an ancestor j to the row i, that row writes and then reads

        u[i] = beta[i] * (v[i] - sum of d(i, j) * (k[i] . k[j]) * u[j], for j before i)
        o[i] = sum of d(i, j) * (q[i] . k[j]) * u[j], for j up to i

    For a block of rows, the first line is one triangular solve.
    """
    query, key, value = _heads(layer, mixed.float())
    query, key = _normalised(query, layer.head_k_dim**-0.5), _normalised(key, 1)
    beta = beta.float()[..., None]
    keys = context.with_prefix(layer, "key", key.flatten(1)).unflatten(1, key.shape[1:])
    written = context.with_prefix(layer, "written", (beta * value).flatten(1))
    written, read = written.unflatten(1, value.shape[1:]), value.new_empty(value.shape)
    totals = _sums_over_ancestors(context, log_decay)
    identity = torch.eye(len(context.blocks[0].sees), device=mixed.device)
    # From here on, the heads come first.
    query, key, beta, new, reading = (
        one.transpose(0, 1) for one in (query, key, beta, written[context.pack.known :], read)
    )

    for rows, seen, sees in context.blocks:
        count, total = sees.shape[0], totals.index_select(0, seen).T.contiguous()
        decay = (total[:, -count:, None] - total[:, None]).float()
        decay = decay.clamp_(_LEAST_LOG_DECAY, 0).exp_().mul_(sees).unflatten(0, (key.shape[0], -1))
        seen_keys = keys.index_select(0, seen).permute(1, 2, 0)
        overlaps = (decay * key[:, rows].bmm(seen_keys)[:, None]).flatten(0, 1).mul_(beta[:, rows])
        weights = decay.mul_(query[:, rows].bmm(seen_keys)[:, None]).flatten(0, 1)

        # The inverse is narrower than the values, and a product is faster than a solve.
        inverse = torch.linalg.solve_triangular(
            overlaps[..., -count:], identity[:count, :count], upper=False, unitriangular=True
        )
        values = written.index_select(0, seen).transpose(0, 1)
        wanted = values[:, -count:].baddbmm(overlaps[..., :-count], values[:, :-count], alpha=-1)
        new[:, rows] = values[:, -count:] = inverse.bmm(wanted)
        reading[:, rows] = weights.bmm(values)
    return read


def _normalised(vectors: Tensor, length: float) -> Tensor:
    squares: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square_()
    return vectors * squares.add_(_NORM_EPSILON).rsqrt_().mul_(length)


def _sums_over_ancestors(context: Context, values: Tensor) -> Tensor:
    """A value counts from its own row to its last descendant. In float64, as the sums are long."""
    values = values.double()
    steps = functional.pad(values, (0, 0, 0, 1)).index_add_(0, context.ends + 1, values, alpha=-1)
    return steps.cumsum(0)[:-1]
