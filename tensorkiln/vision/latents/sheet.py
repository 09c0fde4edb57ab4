"""A few sources beside what the VAE decodes from their stored latents."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from torch.nn import functional

from tensorkiln.core.errors import KilnError
from tensorkiln.media.contact_sheet import contact_sheet
from tensorkiln.store.format.rows import Row, Setup
from tensorkiln.store.read.cache import Cache
from tensorkiln.vision.decoding import decode_again
from tensorkiln.vision.latents.families import VaeFamily
from tensorkiln.vision.latents.framing import read_pixels
from tensorkiln.vision.latents.vae import affine, load_vae
from tensorkiln.vision.preview import spread

_PAIRS = 4
_SIDE = 192  # this step may have no GPU, and a whole megapixel takes a CPU about a minute


@torch.inference_mode()
def decoded_sheet(folder: Path, setup: Setup, rows: Sequence[Row]) -> bytes:
    """The centre of each picture, or of a clip's first frame."""
    cache, vae, family = Cache(folder), load_vae(setup), VaeFamily(**setup["family"])
    offset, scale = affine(vae, family)
    tiles: list[tuple[str, Image.Image | None]] = []
    for row in map(rows.__getitem__, spread(len(rows), _PAIRS)):
        latents = cache.get(row.id).float()[None] / scale + offset
        down, across = (_centre(side, _SIDE // family.stride) for side in latents.shape[-2:])
        latents = (
            latents[:, :, :1, down, across] if family.time_axis else latents[..., down, across]
        )
        if family.normalisation == "batch_norm":
            latents = functional.pixel_shuffle(latents, 2)
        decoded = vae.decode(latents).sample[0]
        pixels = ((decoded[:, 0] if family.time_axis else decoded) + 1) * 127.5
        box = across.start, down.start, across.stop, down.stop
        left, top, right, bottom = (family.stride * edge for edge in box)
        try:
            source = Image.fromarray(decode_again(row, read_pixels)[0, top:bottom, left:right])
        except KilnError:
            source = None
        picture = Image.fromarray(pixels.round().clamp(0, 255).byte().permute(1, 2, 0).numpy())
        tiles += [(row.id, source), ("decoded", picture)]
    return contact_sheet(tiles, exact=True)


def _centre(size: int, most: int) -> slice:
    start = max(0, size - most) // 2
    return slice(start, min(size, start + most))
