"""How many tokens a forward pass gets."""

from importlib.util import find_spec

import torch
from transformers import PreTrainedConfig

_CPU_TOKENS = 512
# Enough to fill any GPU.
_MAX_GPU_TOKENS = 16_384
# A generous bound on a pass's live tensors, in hidden states a token.
_STATES_A_TOKEN = 200


def default_budget(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> int:
    if device.type != "cuda":
        return _CPU_TOKENS
    torch.cuda.empty_cache()  # what loading reserved and no longer uses is free too
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return max(1, min(_MAX_GPU_TOKENS, free_bytes // _token_bytes(config, dtype)))


def prefix_cost(config: PreTrainedConfig, length: int, dtype: torch.dtype) -> int:
    """The memory of one row's copy of a cached prefix, in tokens of the budget."""
    if not length:
        return 0
    recurrent = _linear_layers(config)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    size = (config.num_hidden_layers - recurrent) * length * 2 * heads * head * dtype.itemsize
    if recurrent:  # whatever the length: 50 MB in Qwen3.5-9B
        state = config.linear_key_head_dim * config.linear_value_head_dim * torch.float32.itemsize
        size += recurrent * config.linear_num_value_heads * state
    return int(-(-size // _token_bytes(config, dtype)))


def has_linear_attention(config: PreTrainedConfig) -> bool:
    return _linear_layers(config) > 0


def uses_fla(device: torch.device) -> bool:
    """Whether transformers hands linear attention to flash-linear-attention's kernels."""
    return device.type == "cuda" and find_spec("fla") is not None


def _linear_layers(config: PreTrainedConfig) -> int:
    gated_delta = hasattr(config, "linear_num_value_heads")
    return int(config.layer_types.count("linear_attention")) if gated_delta else 0


def _token_bytes(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    return int(_STATES_A_TOKEN * config.hidden_size * dtype.itemsize)
