"""Saves a tiny Llama with a real trainer, on three CPU ranks. Its sizes do not divide by three.

    python -m tests.checkpoints.trainers.make deepspeed-3 FOLDER

FOLDER gets the run, the config, and the live model's logits after the last step. DeepSpeed and
verl are no dependencies, so what they wrote is kept in tests/fixtures/trainers.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}


def llama(lora, sizes):
    model = LlamaForCausalLM(LlamaConfig(**sizes, tie_word_embeddings=True))
    if lora:
        from peft import LoraConfig, get_peft_model

        targets = ["q_proj", "v_proj", "down_proj"]
        model = get_peft_model(model, LoraConfig(r=2, lora_alpha=5, target_modules=targets))
    return model


def deepspeed_run(model, ids, run, options, steps):
    import deepspeed

    trained = [one for one in model.parameters() if one.requires_grad]
    groups = [{"params": [one for one in trained if one.ndim == ndim]} for ndim in (1, 2)]
    kind = torch.optim.AdamW if "bf16" in options else torch.optim.SGD
    optimizer = kind([group for group in groups if group["params"]], lr=0.2)
    config = {
        "train_micro_batch_size_per_gpu": len(ids),
        "bf16": {"enabled": "bf16" in options},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": int(options[0]),
            "sub_group_size": 700,
            "reduce_bucket_size": 10**6,
        },
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(steps):
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()
        engine.save_checkpoint(run)
    for script in run.glob("*.py"):
        script.unlink(missing_ok=True)
    return engine


def shard(model, mesh_shape):
    mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=("ddp", "fsdp")[-len(mesh_shape) :])
    layers = [one for one in model.modules() if type(one).__name__ == "LlamaDecoderLayer"]
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return torch.optim.SGD(model.parameters(), lr=0.2)


def take_step(model, optimizer, ids):
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def accelerate_run(model, ids, run, ranks, options, steps):
    """accelerate starts FSDP only on a GPU, so this calls what `Trainer` saves with."""
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils import save_fsdp_model

    kind = "FULL_STATE_DICT" if "full" in options else "SHARDED_STATE_DICT"
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
    accelerator, optimizer = Accelerator(cpu=True), shard(model, (ranks,))
    for _ in range(steps):
        take_step(model, optimizer, ids)
    save_fsdp_model(plugin, accelerator, model, run / f"checkpoint-{steps}", adapter_only=True)
    return model


def verl_run(model, ids, run, mesh_shape, steps):
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    optimizer = shard(model, mesh_shape)
    contents = {"save_contents": ["model"], "load_contents": ["model"]}
    manager = FSDPCheckpointManager(model, optimizer, checkpoint_config=contents)
    for step in range(1, steps + 1):
        take_step(model, optimizer, ids)
        manager.save_checkpoint(str(run / f"global_step_{step}" / "actor"), global_step=step)
    return model


def train(rank, ranks, meeting, kind, folder, sizes, steps):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    torch.distributed.init_process_group("gloo", f"file://{meeting}/a", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    trainer, *options = kind.split("-")
    model, ids = llama("lora" in options, sizes), torch.randint(sizes["vocab_size"], (2, 12))
    model.config.architectures = ["LlamaForCausalLM"]
    if trainer == "deepspeed":
        live = deepspeed_run(model, ids, folder / "run", options, steps)
    elif trainer == "accelerate":
        live = accelerate_run(model, ids, folder / "run", ranks, options, steps)
    else:
        live = verl_run(model, ids, folder / "run", (2, 2) if ranks == 4 else (ranks,), steps)
    with torch.no_grad():
        logits = live(ids).logits
    if rank == 0:
        save_file({"ids": ids, "logits": logits}, folder / "expected.safetensors")
        if trainer != "verl":
            model.config.save_pretrained(folder / "config")
            if "lora" in options:
                model.peft_config["default"].save_pretrained(folder / "run")
    torch.distributed.destroy_process_group()


def make(kind, folder, ranks=3, sizes=SIZES, steps=2):
    os.environ |= {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_COMPILE_DISABLE": "1",
    }
    with tempfile.TemporaryDirectory() as meeting:
        arguments = (ranks, meeting, kind, folder, sizes, steps)
        torch.multiprocessing.spawn(train, arguments, ranks)


if __name__ == "__main__":
    make(sys.argv[1], Path(sys.argv[2]), ranks=4 if "hybrid" in sys.argv[1] else 3)
