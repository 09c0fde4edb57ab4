"""The plain forward pass that the check compares with: transformers' tower, unchanged."""

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Qwen3VLVisionModel

from tensorkiln.compute.twins import in_float32
from tensorkiln.vision.ming.encoder import MingImageEncoder, make_rotary_embedding
from tensorkiln.vision.ming.preprocessing import Grid


class PlainPass:
    """It shares the encoder's weights, and none of its modules."""

    def __init__(self, encoder: MingImageEncoder, *, exact: bool = False) -> None:
        """`exact` computes in float32, whatever the weights' type."""
        dtype = torch.float32 if exact else encoder.dtype
        with torch.device("meta"):
            self._tower = Qwen3VLVisionModel(encoder.vision.config).eval()
        self._tower.load_state_dict(encoder.vision.state_dict(), assign=True)
        make_rotary_embedding(self._tower, encoder.device)
        # The convolution runs on the CPU, since cuDNN would round it to TF32.
        self._tower.patch_embed.to("cpu", torch.float32).register_forward_hook(
            lambda _, __, embedded: embedded.to(encoder.device, dtype)
        )
        if dtype != encoder.dtype:
            self._tower = in_float32(self._tower)
        weights = list(encoder.linear_proj.state_dict().values())
        self._projector = list(zip(weights[::2], weights[1::2], strict=True))
        self._device = encoder.device

    @torch.no_grad()
    def __call__(self, patches: Tensor, grid: Grid) -> Tensor:
        """The embeds of one picture, from its normalised patches on the CPU."""
        embeds = self._tower(patches, torch.tensor([grid], device=self._device)).pooler_output
        for index, (weight, bias) in enumerate(self._projector):
            embeds = functional.gelu(embeds) if index else embeds
            embeds = functional.linear(embeds, weight.to(embeds.dtype), bias.to(embeds.dtype))
        return functional.normalize(embeds.float(), dim=-1)
