"""Tiny random VAEs whose constants are far from 0 and 1, and each pipeline's own encoding."""

import json
from types import SimpleNamespace

import diffusers
import numpy as np
import torch

_KL = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [8, 8, 16, 16],
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
_STATISTICS = {"latents_mean": [0.9, -1.4, 2.1, 0.3], "latents_std": [2.5, 0.4, 1.7, 3.1]}
_CAUSAL = {"base_dim": 8, "z_dim": 4, "num_res_blocks": 1, **_STATISTICS}
_SHIFTED = _KL | {"latent_channels": 16, "scaling_factor": 0.36, "shift_factor": 0.7}
_WAN_5B = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "is_residual": True}
FAMILIES = {
    "sd": ("StableDiffusionPipeline", "KL", _KL | {"scaling_factor": 0.18}),
    "sdxl": ("StableDiffusionXLPipeline", "KL", _KL | {"scaling_factor": 0.13}),
    "playground": ("StableDiffusionXLPipeline", "KL", _KL | {"scaling_factor": 0.5} | _STATISTICS),
    "sd3": ("StableDiffusion3Pipeline", "KL", _SHIFTED),
    "flux": ("FluxPipeline", "KL", _SHIFTED | {"use_quant_conv": False}),
    "z-image": ("ZImagePipeline", "KL", _SHIFTED),
    "flux2": ("Flux2KleinPipeline", "KLFlux2", _KL | {"latent_channels": 4}),
    "qwen-image": ("QwenImagePipeline", "KLQwenImage", _CAUSAL),
    "wan": ("WanPipeline", "KLWan", _CAUSAL),
    "wan-5b": ("WanPipeline", "KLWan", _CAUSAL | _WAN_5B | {"scale_factor_spatial": 16}),
}


def make_vae(family, seed=0, **changes):
    torch.manual_seed(seed)
    _, name, config = FAMILIES[family]
    vae = getattr(diffusers, f"Autoencoder{name}")(**config | changes).eval().requires_grad_(False)
    if family == "flux2":
        vae.bn.running_mean.normal_()
        vae.bn.running_var.uniform_(0.2, 4)
    return vae


def save_pipeline(folder, family, vae=None, **options):
    (vae or make_vae(family)).save_pretrained(folder / "vae", **options)
    (folder / "model_index.json").write_text(json.dumps({"_class_name": FAMILIES[family][0]}))
    return folder


def as_input(frames):
    """[1, 3, frames, height, width]"""
    pixels = torch.from_numpy(np.stack([np.asarray(frame) for frame in frames]))
    return pixels.permute(3, 0, 1, 2)[None] / 127.5 - 1


def pipelines_latents(family, vae, pixels, deviations=0):
    """The pipeline's own code, on a draw that is this many deviations above the mean."""
    pixels = pixels if family in ("qwen-image", "wan", "wan-5b") else pixels[:, :, 0]
    posterior = vae.encode(pixels).latent_dist
    draw = posterior.mean + deviations * posterior.std
    fixed = SimpleNamespace(
        config=vae.config,
        dtype=vae.dtype,
        bn=getattr(vae, "bn", None),
        encode=lambda *_: SimpleNamespace(latents=draw),
        float=lambda: None,
        to=lambda *_, **__: None,
    )
    unnoised = SimpleNamespace(add_noise=lambda x, *_: x, scale_noise=lambda x, *_: x)
    pipe = SimpleNamespace(vae=fixed, scheduler=unnoised, vae_scale_factor=8)
    pipe._patchify_latents = diffusers.Flux2KleinPipeline._patchify_latents
    pipe.vae_scale_factor_temporal, pipe.vae_scale_factor_spatial = 4, 8
    zero, where = torch.zeros(1), {"dtype": torch.float32, "device": "cpu"}
    sizes = {"batch_size": 1, "num_channels_latents": draw.shape[1], "generator": None}
    sizes |= {"height": 8 * draw.shape[-2], "width": 8 * draw.shape[-1], "timestep": zero}
    if name := {"flux": "FluxImg2Img", "flux2": "Flux2Klein", "qwen-image": "QwenImageImg2Img"}.get(
        family
    ):
        return getattr(diffusers, f"{name}Pipeline")._encode_vae_image(pipe, pixels, None)[0]
    if family == "z-image":
        return diffusers.ZImageImg2ImgPipeline.prepare_latents(pipe, pixels, **sizes, **where)[0]
    if family.startswith("wan"):
        where["device"] = torch.device("cpu")
        return diffusers.WanVideoToVideoPipeline.prepare_latents(pipe, pixels, **sizes, **where)[0]
    name = {"sd": "", "sd3": "3"}.get(family, "XL")
    prepare = getattr(diffusers, f"StableDiffusion{name}Img2ImgPipeline").prepare_latents
    return prepare(pipe, pixels, zero, 1, 1, **where)[0]


def error(result, expected):
    assert result.shape == expected.shape
    return float((result.float() - expected).norm() / expected.norm())
