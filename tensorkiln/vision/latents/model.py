"""A VAE, as the batches need it."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from threading import Event
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tensorkiln.compute import devices
from tensorkiln.compute.agreement import Expected, agreement, dithered, limit_for
from tensorkiln.core.checks import Check
from tensorkiln.core.files.members import Readable
from tensorkiln.core.progress import log
from tensorkiln.store.format.rows import Row, Setup, tensor_dtype
from tensorkiln.vision.latents.families import VaeFamily
from tensorkiln.vision.latents.fast import fast_copy
from tensorkiln.vision.latents.framing import read_pixels
from tensorkiln.vision.latents.settings import LatentSettings
from tensorkiln.vision.latents.vae import affine, load_vae, plain_encode

Tensors = dict[str, Tensor]

_PIXEL_BUDGETS = {"cpu": 1 << 16, "cuda": 1 << 22}
_PIXELS_AT_ONCE = 1 << 22  # in float32, each takes some 2.5 kB
_OVERFLOW = "The VAE gave NaN or infinity. With float16 as --compute-dtype, use bfloat16."


class LatentModel:
    smaller = "Lower --resolution or --frames, or use a device with more memory."

    def __init__(self, setup: Setup, settings: LatentSettings) -> None:
        self._family = family = VaeFamily(**setup["family"])
        self._store_dtype: torch.dtype = getattr(torch, tensor_dtype(setup["store_dtype"]))
        self.device = devices.choose_device(settings.device)
        pixels = settings.pixel_budget or _PIXEL_BUDGETS[self.device.type]
        self.budget = max(1, pixels // family.stride**2)
        self.tokens_at_once = _PIXELS_AT_ONCE // family.stride**2
        self._exact = load_vae(setup).to(self.device)
        self.dtype = devices.choose_dtype(settings.compute_dtype, self.device)
        if self.dtype == torch.float16 and self._exact.config.get("force_upcast"):
            log.warning(
                "--compute-dtype float16 is not used: the VAE's config has force_upcast, which "
                "says that it overflows. It runs in float32; bfloat16 would be faster."
            )
            self.dtype = torch.float32
        self._plain = self._exact
        if self.dtype != torch.float32:  # diffusers' own `to` would warn of any change of type
            self._plain = torch.nn.Module.to(copy.deepcopy(self._exact), self.dtype)
        self._offset, self._scale = (one.to(self.device) for one in affine(self._exact, family))
        self._fast = fast_copy(self._plain)

    def read(self, file: Readable, rows: Sequence[Row], stop: Event | None) -> list[Tensors]:
        return [{"pixels": torch.from_numpy(one)} for one in read_pixels(file, rows, stop)]

    @torch.inference_mode()
    def encode(self, batch: Tensors) -> Tensors:
        # The channels stay last in memory, as they were decoded.
        pixels = batch["pixels"].float().div_(127.5).sub_(1).to(self.dtype).permute(0, 4, 1, 2, 3)
        pixels = pixels if self._family.time_axis else pixels[:, :, 0]
        # A copy, as Wan's and Qwen-Image's classes keep a clip's earlier frames on themselves.
        posterior = copy.copy(self._fast).encode(pixels).latent_dist
        mean, std = posterior.mean.float(), (posterior.logvar.float() / 2).exp()
        if self._family.normalisation == "batch_norm":
            mean, std = functional.pixel_unshuffle(mean, 2), functional.pixel_unshuffle(std, 2)
        tensors = {"mean": (mean - self._offset) * self._scale, "std": std * self._scale.abs()}
        return {name: one.to(self._store_dtype).contiguous() for name, one in tensors.items()}

    def check(self, row: Row, inputs: Tensors, encoded: Tensors) -> Check:
        """Against diffusers' plain `encode`, on that picture alone. A channel counts as a token."""
        pixels = (inputs["pixels"].permute(3, 0, 1, 2) / 127.5 - 1).contiguous().to(self.device)
        least = torch.finfo(self._store_dtype).smallest_normal  # below it, digits are lost

        def channels(mean: Tensor, std: Tensor) -> Tensor:
            return torch.cat([mean.float(), std.float() + least]).flatten(1)

        def plain(vae: Any, moved: Tensor) -> Tensor:
            return channels(*plain_encode(vae, self._family, moved, self._exact))

        def rounded(draw: int) -> Tensor:
            return plain(self._plain, dithered(pixels, draw, self.dtype).to(self.dtype))

        half, stored = self.dtype != torch.float32, channels(encoded["mean"], encoded["std"])
        limit = limit_for(self._store_dtype)
        expected = Expected(plain(self._exact, pixels), limit, rounded if half else None)
        check = agreement(row.id, stored, expected)
        return check if stored.isfinite().all() else replace(check, detail=_OVERFLOW)
