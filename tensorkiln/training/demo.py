"""Drawn pictures with captions, and a tiny FLUX pipeline of random weights to prepare them for."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tensorkiln.vision.ming.demo import draw_polygon

_LABEL = "Random weights in FLUX.1's layout, for trying tensorkiln. The tensors mean nothing."
_CORNERS = {"triangle": 3, "square": 4, "pentagon": 5, "hexagon": 6}
_SIZES = {"wide": (192, 128), "tall": (128, 192), "small": (96, 96)}
_WIDTH = 32


def write_photos(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for shape, corners in _CORNERS.items():
        for size, (width, height) in _SIZES.items():
            path = folder / f"{shape}-{size}.jpg"
            draw_polygon(width, height, corners).save(path)
            path.with_suffix(".txt").write_text(f"a white {shape} in a {size} picture\n")


def write_random_flux(folder: Path) -> None:
    library: Any = diffusers  # its constructors have no annotations
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        pipeline = library.FluxPipeline(
            **_clip(),
            **_t5(),
            scheduler=library.FlowMatchEulerDiscreteScheduler(),
            vae=library.AutoencoderKL(
                down_block_types=["DownEncoderBlock2D"] * 4,
                up_block_types=["UpDecoderBlock2D"] * 4,
                block_out_channels=[8, 8, 16, 16],
                norm_num_groups=4,
                latent_channels=16,
                scaling_factor=0.3611,
                shift_factor=0.1159,
            ),
            transformer=library.FluxTransformer2DModel(
                num_layers=1,
                num_single_layers=1,
                num_attention_heads=2,
                attention_head_dim=16,
                axes_dims_rope=(4, 6, 6),
                joint_attention_dim=_WIDTH,
                pooled_projection_dim=_WIDTH,
            ),
        )
    pipeline.save_pretrained(folder)
    (folder / "README.md").write_text(_LABEL + "\n")


def _clip() -> dict[str, object]:
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{one}</w>" for one in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokens),
        bos_token_id=len(tokens) - 2,
        eos_token_id=len(tokens) - 1,
        hidden_size=_WIDTH,
        intermediate_size=2 * _WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    return {
        "text_encoder": transformers.CLIPTextModel(config),
        "tokenizer": transformers.CLIPTokenizer(vocabulary, [], model_max_length=77),
    }


def _t5() -> dict[str, object]:
    tokens = ["<pad>", "</s>", "<unk>", "▁", *map(chr, range(ord("!"), ord("~") + 1))]
    config = transformers.T5Config(
        vocab_size=len(tokens), d_model=_WIDTH, d_kv=16, d_ff=2 * _WIDTH, num_layers=2, num_heads=2
    )
    return {
        "text_encoder_2": transformers.T5EncoderModel(config),
        "tokenizer_2": transformers.T5Tokenizer([(one, 0.0) for one in tokens], extra_ids=0),
    }
