"""Whole tiny pipelines: what each makes of raw captions, and a training step's loss."""

import diffusers
import torch
from torch.nn import functional

from tests.latents.vaes import FAMILIES, make_vae
from tests.text.pipelines import make_pipeline

NAMES = ["sd", "sdxl", "sd3", "flux", "flux2", "qwen-image", "z-image", "wan"]
_UNET = {
    "block_out_channels": (8, 8),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "attention_head_dim": 2,
}
_SIZES = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
_HEADS = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
DENOISERS = {
    "sd": lambda: diffusers.UNet2DConditionModel(**_UNET, cross_attention_dim=32),
    "sdxl": lambda: diffusers.UNet2DConditionModel(
        **_UNET, **_SIZES, cross_attention_dim=64, projection_class_embeddings_input_dim=48
    ),
    "sd3": lambda: diffusers.SD3Transformer2DModel(
        **_HEADS | {"num_layers": 2},
        sample_size=16,
        joint_attention_dim=80,
        caption_projection_dim=32,
        pooled_projection_dim=48,
    ),
    "flux": lambda: diffusers.FluxTransformer2DModel(
        **_HEADS,
        num_single_layers=1,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    ),
    "flux2": lambda: diffusers.Flux2Transformer2DModel(
        **_HEADS,
        in_channels=16,
        num_single_layers=1,
        joint_attention_dim=96,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=False,
    ),
    "qwen-image": lambda: diffusers.QwenImageTransformer2DModel(
        **_HEADS, in_channels=16, out_channels=4, joint_attention_dim=32, axes_dims_rope=(4, 6, 6)
    ),
    "z-image": lambda: diffusers.ZImageTransformer2DModel(
        dim=32,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=32,
        axes_dims=[4, 6, 6],
    ),
    "wan": lambda: diffusers.WanTransformer3DModel(
        **_HEADS, in_channels=4, out_channels=4, text_dim=32, freq_dim=16, ffn_dim=32
    ),
}


def save_whole(name, folder):
    pipeline = make_pipeline(FAMILIES[name][0], folder)
    make_vae(name).save_pretrained(folder / "vae")
    return pipeline


def make_denoiser(name):
    torch.manual_seed(0)
    model = DENOISERS[name]().eval().requires_grad_(False)
    for weight in model.parameters():  # some start as zeros or as nothing, and would hide an input
        weight.normal_(0, 0.3)
    return model


def encode_prompts(name, pipeline, texts):
    """By the names that the pipeline itself gives its results."""
    cpu, texts = {"device": torch.device("cpu")}, list(texts)
    unguided = cpu | {"do_classifier_free_guidance": False}
    if name in ("sdxl", "sd3"):
        found = pipeline.encode_prompt(texts, *[None] * (1 + (name == "sd3")), **unguided)
        return {"prompt_embeds": found[0], "pooled_prompt_embeds": found[2]}
    names, options = {
        "sd": ((), unguided | {"num_images_per_prompt": 1}),
        "flux": (("pooled_prompt_embeds", "text_ids"), cpu),
        "flux2": (("text_ids",), cpu),
        "qwen-image": (("prompt_embeds_mask",), cpu | {"max_sequence_length": 512}),
        "z-image": ((), unguided),
        "wan": ((), unguided | {"max_sequence_length": 512}),
    }[name]
    return dict(
        zip(("prompt_embeds", *names), pipeline.encode_prompt(texts, **options), strict=False)
    )


def loss(name, model, batch):
    """Each picture's, halfway to a fixed noise."""
    latents, text = batch["latents"], batch["prompt_embeds"]
    noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(0))
    noisy, target, time = (latents + noise) / 2, noise - latents, torch.full([len(latents)], 0.5)
    pooled, (height, width) = batch.get("pooled_prompt_embeds"), latents.shape[-2:]

    def packed(images, patch=2):
        return functional.pixel_unshuffle(images.flatten(1, -3), patch).flatten(2).mT

    if name in ("sd", "sdxl"):
        sizes = {"text_embeds": pooled, "time_ids": batch.get("add_time_ids")}
        output = model(noisy, 1000 * time, text, added_cond_kwargs=sizes).sample
    elif name == "sd3":
        output = model(noisy, text, pooled, 1000 * time).sample
    elif name == "wan":
        output = model(noisy, 1000 * time, text).sample
    elif name == "z-image":
        output = torch.stack(model(list(noisy[:, :, None]), time, text)[0])[:, :, 0]
    elif name == "flux":
        ids = diffusers.FluxPipeline._prepare_latent_image_ids(
            1, height // 2, width // 2, "cpu", None
        )
        output, target = (
            model(packed(noisy), text, pooled, time, ids, batch["text_ids"]).sample,
            packed(target),
        )
    elif name == "flux2":
        ids = diffusers.Flux2KleinPipeline._prepare_latent_ids(latents)
        output, target = (
            model(packed(noisy, 1), text, time, ids, batch["text_ids"]).sample,
            packed(target, 1),
        )
    else:
        shapes = [[(1, height // 2, width // 2)]] * len(latents)
        output = model(packed(noisy), text, batch["prompt_embeds_mask"], time, shapes).sample
        target = packed(target)
    return (output - target).square().flatten(1).mean(1)
