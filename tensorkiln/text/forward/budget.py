"""How many tokens a forward pass gets."""

import torch
from transformers import PreTrainedConfig

_CPU_TOKENS = 1024
CPU_GROWTH = 8
"""A pack of conversations may be this many times larger, to keep long shared turns together."""
# Enough to fill any GPU.
_MAX_GPU_TOKENS = 16_384
# A generous bound on a pass's live tensors, in hidden states a token.
_STATES_A_TOKEN = 200
# A token that is only gathered for a mixer takes at most this fraction of that.
_GATHERED_A_TOKEN = 8
# A kernel's grid may have sequences times heads on such an axis.
_MAX_GRID_AXIS = 65_535


def default_budget(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> int:
    if device.type != "cuda":
        return _CPU_TOKENS
    torch.cuda.empty_cache()  # what loading reserved and no longer uses is free too
    free_bytes, _ = torch.cuda.mem_get_info(device)
    token_bytes = _STATES_A_TOKEN * config.hidden_size * dtype.itemsize
    return int(max(1, min(_MAX_GPU_TOKENS, free_bytes // token_bytes)))


def sequence_cost(config: PreTrainedConfig, device: torch.device, budget: int, length: int) -> int:
    """What a sequence takes of a pack's budget on a GPU, however many of its rows are shared."""
    if device.type == "cpu":
        return 0
    most_sequences = _MAX_GRID_AXIS // getattr(config, "linear_num_value_heads", 1)
    return max(length // _GATHERED_A_TOKEN, -(-budget // most_sequences))
