"""Fine-tune FLUX.1's transformer from a training set. Run it again to resume, on any ranks.

    tensorkiln prepare --pipeline PIPELINE --data photos/ --out sets/mine --resolution 1024
    torchrun --nproc-per-node 2 examples/finetune_flux.py sets/mine --pipeline PIPELINE --out run

It trains every weight in float32, which suits a small model. For the real one, add LoRA or FSDP.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from diffusers import FluxTransformer2DModel
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from tensorkiln import TrainingSet, save_witness


def flow_matching_inputs(batch, guided):
    """The model's inputs, and the velocity that it should give."""
    # FLUX takes each 2 x 2 patch of a latent as one token.
    patches = functional.pixel_unshuffle(batch["latents"].float(), 2)
    tokens, device = patches.flatten(2).mT, patches.device
    places = torch.cartesian_prod(*(torch.arange(size) for size in (1, *patches.shape[2:])))
    noise, times = torch.randn_like(tokens), torch.randn(len(tokens), device=device).sigmoid()
    inputs = {
        "hidden_states": tokens.lerp(noise, times[:, None, None]),
        "encoder_hidden_states": batch["prompt_embeds"].float(),
        "pooled_projections": batch["pooled_prompt_embeds"].float(),
        "timestep": times,
        "img_ids": places.to(device),
        "txt_ids": batch["text_ids"],
        "guidance": torch.ones_like(times) if guided else None,
    }
    return inputs, noise - tokens


def main(options):
    rank, on_gpu = int(os.environ.get("RANK", 0)), torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpu else "cpu")
    model = FluxTransformer2DModel.from_pretrained(options.pipeline, subfolder="transformer")
    trained = model.train().to(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if on_gpu else "gloo")
        trained = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)

    checkpoint = options.out / "checkpoint.pt"
    saved = torch.load(checkpoint, "cpu", weights_only=True) if checkpoint.exists() else {}
    if saved and rank == 0:
        print(
            f"Resuming {checkpoint} after step {saved['step']}, on the version of the set that it "
            "began with. To train on another set or version, give a new --out."
        )
    samples = TrainingSet(options.set, saved["loader"]["version"] if saved else None)
    loader = samples.loader(options.batch_size, caption_dropout=0.1, num_workers=2, device=device)
    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, saved.get("step", 0)
    for name in parts.keys() & saved.keys():
        parts[name].load_state_dict(saved[name])

    def save():
        options.out.mkdir(parents=True, exist_ok=True)
        state = {name: part.state_dict() for name, part in parts.items()} | {"step": step}
        torch.save(state, checkpoint.with_suffix(".part"))
        checkpoint.with_suffix(".part").replace(checkpoint)
        save_witness(options.out, model, **inputs)  # `tensorkiln convert` holds the release to it

    while loader.epoch < options.epochs:
        for batch in loader:
            step += 1
            torch.manual_seed(step << 16 | rank)
            inputs, velocity = flow_matching_inputs(batch, model.config.guidance_embeds)
            loss = functional.mse_loss(trained(**inputs).sample, velocity)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if rank == 0:
                print(f"epoch {loader.epoch}, step {step}: loss {loss.item():.4f}", flush=True)
                if step % options.save_every == 0:
                    save()
    if rank == 0:
        if step > saved.get("step", 0):
            save()
        model.save_pretrained(options.out / "transformer")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set")
    parser.add_argument("--pipeline", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--save-every", type=int, default=100, help="steps")
    options = parser.parse_args()
    if options.out.parts[:1] == ("s3:",):
        parser.error("--out must be a local folder. Only the set may be in a bucket.")
    main(options)
