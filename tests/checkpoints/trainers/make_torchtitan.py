"""Saves torchtitan's own Llama or Qwen3, at a tiny size and with random weights.

    python -m tests.checkpoints.trainers.make_torchtitan llama FOLDER

Its training loop needs a GPU, so this calls its model and saves as its checkpointer does.
"""

import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import torch
import transformers
from safetensors.torch import save_file
from torch.distributed.checkpoint import save

SIZES = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def build(family):
    # This part of it needs a nightly torch, and only its experts use it.
    sys.modules["torchtitan.models.common.dist_moe.runtime"] = MagicMock()
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.common import ComplexRoPE, CosSinRoPE
    from torchtitan.models.llama3 import flavors as llama
    from torchtitan.models.qwen3 import flavors as qwen

    flavors = llama if family == "llama" else qwen
    whole = flavors.build_model_config(
        "debugmodel", parallelism=ParallelismConfig(), seq_len=64, attn_backend="flex"
    )
    shape = {"n_layers": 2, "dim": 16, "n_heads": 4, "n_kv_heads": 2, "hidden_dim": 22}
    shape |= {"attn_backend": "flex", "enable_sp": False}
    if family == "llama":
        rope = ComplexRoPE.Config(dim=4, max_context_length=64, theta=500000, scaling="llama")
        layers = llama._build_llama3_layers(**shape, rope=rope)
        scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        scaling |= {"rope_type": "llama3", "original_max_position_embeddings": 8192}
        more = {"rope_parameters": scaling | {"rope_theta": 5e5}, "max_position_embeddings": 131072}
        config = transformers.LlamaConfig(**SIZES, **HEADS, rms_norm_eps=1e-5, **more)
    else:
        rope = CosSinRoPE.Config(dim=8, max_context_length=64, theta=1000000)
        layers = qwen._build_qwen3_layers(**shape, head_dim=8, rope=rope)
        more = {"head_dim": 8, "tie_word_embeddings": whole.enable_weight_tying}
        config = transformers.Qwen3Config(**SIZES, **HEADS, rope_theta=1e6, **more)
    tiny = replace(
        whole,
        dim=16,
        vocab_size=31,
        layers=layers,
        tok_embeddings=replace(whole.tok_embeddings, num_embeddings=31, embedding_dim=16),
        norm=replace(whole.norm, normalized_shape=16),
        lm_head=replace(whole.lm_head, in_features=16, out_features=31),
    )
    return tiny.build(), config


@torch.no_grad()
def make(family, folder):
    torch.manual_seed(0)
    torch.compiler.set_stance("force_eager")
    model, config = build(family)
    model.init_states()
    for parameter in model.parameters():
        parameter.normal_(float(parameter.ndim == 1), 0.3)
    ids, positions = torch.randint(31, (1, 12)), torch.arange(12)
    logits = model(ids[0], positions, model._get_attention_metadata(positions))
    state = model.state_dict() | {"train_state": {"step": torch.tensor(2)}}
    save(state, checkpoint_id=folder / "run/checkpoint/step-2", no_dist=True)
    config.save_pretrained(folder / "config")
    save_file({"ids": ids, "logits": logits[None]}, folder / "expected.safetensors")


if __name__ == "__main__":
    make(sys.argv[1], Path(sys.argv[2]))
