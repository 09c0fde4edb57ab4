"""Three ranks train a tiny tied Llama under FSDP2. Its sizes do not divide by three."""

import os
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint import save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

RANKS = 3


def train(rank, folder):
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=RANKS
    )
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=257,
        hidden_size=32,
        intermediate_size=4,  # so that the last rank has no row of the MLP
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    model, mesh = LlamaForCausalLM(config), init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    ids = torch.randint(257, (2, 12))
    for step in (9, 10):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments, "step": torch.tensor(step)}
        save(state, checkpoint_id=folder / "run" / f"step-{step}")
    with torch.no_grad():
        logits = model(ids).logits
    if rank == 0:
        config.save_pretrained(folder / "config")
        save_file({"ids": ids, "logits": logits}, folder / "expected.safetensors")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    # Forked, so that the ranks share one import of torch and transformers.
    torch.multiprocessing.start_processes(train, (Path(sys.argv[1]),), RANKS, start_method="fork")
