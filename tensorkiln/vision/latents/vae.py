"""diffusers' VAE in float32, and its plain `encode`, normalised as the pipelines write it."""

from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor
from torch.nn import functional

from tensorkiln.core.errors import InputError
from tensorkiln.core.wording import some
from tensorkiln.store.format.rows import Setup
from tensorkiln.vision.latents.families import VaeFamily
from tensorkiln.vision.model_files import config_folder, planned_weights
from tensorkiln.weights.files import loading, variant_of
from tensorkiln.weights.loading import require_all_set


def load_vae(setup: Setup) -> Any:
    files = setup["files"]
    with planned_weights(setup) as paths:
        folder = config_folder(setup)
        with loading(f"the VAE in {folder}", "diffusers"):
            vae, report = getattr(diffusers, setup["family"]["vae_class"]).from_pretrained(
                folder,
                variant=variant_of(Path(files["index"] or files["weights"][0]).name),
                use_safetensors=paths[0].suffix == ".safetensors",
                disable_mmap=True,  # a mapped file that is overwritten kills the process
                low_cpu_mem_usage=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        require_all_set(folder, report, ("bn.num_batches_tracked",))
        if unused := sorted(report["unexpected_keys"]):
            raise InputError(
                f"{folder} has weights that nothing would use: {some(unused)}. Use the config.json "
                "that belongs to them."
            )
    for name in ("latents_mean", "latents_std"):
        given = vae.config.get(name)
        wanted = "statistics" in setup["family"]["normalisation"]
        if wanted and len(given) != setup["family"]["channels"]:
            raise InputError(
                f"{folder}/config.json: {name} has {len(given)} values for "
                f"{setup['family']['channels']} channels. Restore the model's own."
            )
    return vae.float().eval().requires_grad_(False)


@torch.inference_mode()
def plain_encode(
    vae: Any, family: VaeFamily, pixels: Tensor, statistics: Any
) -> tuple[Tensor, Tensor]:
    """The mean and deviation of one picture. `statistics` is the VAE in float32."""
    posterior = vae.encode(pixels[None] if family.time_axis else pixels[None, :, 0]).latent_dist
    mean, std = posterior.mean[0].double().cpu(), posterior.std[0].double().cpu()
    centre, above = (_normalised(statistics, family, one) for one in (mean, mean + std))
    # With 16 digits, even the least deviation survives this difference.
    return centre.float(), (above - centre).abs().float()


def _normalised(vae: Any, family: VaeFamily, latents: Tensor) -> Tensor:
    def by_channel(values: Any) -> Tensor:
        return torch.as_tensor(values).double().cpu().view(-1, *[1] * (latents.ndim - 1))

    config = vae.config
    match family.normalisation:
        case "scale":
            latents = latents * config.scaling_factor
        case "shift":
            latents = (latents - config.shift_factor) * config.scaling_factor
        case "statistics_and_scale":
            latents = (latents - by_channel(config.latents_mean)) * config.scaling_factor
            latents = latents / by_channel(config.latents_std)
        case "statistics":
            latents = (latents - by_channel(config.latents_mean)) / by_channel(config.latents_std)
        case "batch_norm":
            latents = functional.pixel_unshuffle(latents, 2) - by_channel(vae.bn.running_mean)
            latents = latents / (by_channel(vae.bn.running_var) + config.batch_norm_eps).sqrt()
    return latents


def affine(vae: Any, family: VaeFamily) -> tuple[Tensor, Tensor]:
    """The same normalisation as `(z - offset) * scale`, to broadcast over a batch."""
    config, way = vae.config, family.normalisation
    offset, scale = torch.zeros(family.channels), torch.ones(family.channels)
    if way == "batch_norm":
        offset = vae.bn.running_mean.cpu()
        scale = (vae.bn.running_var.cpu() + config.batch_norm_eps).rsqrt()
    elif "statistics" in way:
        offset, scale = (
            offset + torch.tensor(config.latents_mean),
            1 / torch.tensor(config.latents_std),
        )
    elif way == "shift":
        offset += config.shift_factor
    if way in ("scale", "shift", "statistics_and_scale"):
        scale *= config.scaling_factor
    shape = -1, *[1] * (2 + family.time_axis)
    return offset.view(shape), scale.view(shape)
