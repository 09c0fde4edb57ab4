"""An image encoder with its weights, as the batches need it."""

import re
from collections.abc import Sequence
from pathlib import Path
from threading import Event
from typing import Any

import torch
from torch import Tensor, nn

from tensorkiln.compute import devices
from tensorkiln.compute.agreement import Expected, agreement, dithered, limit_for
from tensorkiln.compute.lanes import stop_if_abandoned
from tensorkiln.compute.products import with_fast_products
from tensorkiln.compute.twins import in_float32
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.members import Readable
from tensorkiln.core.progress import log
from tensorkiln.media.images import viewed_image
from tensorkiln.store.format.rows import Row, Setup, tensor_dtype
from tensorkiln.vision.features.tower import Processor, Tensors, blank_model, forward, tower_of
from tensorkiln.vision.model_files import planned_weights
from tensorkiln.vision.settings import MediaSettings
from tensorkiln.weights.files import loading
from tensorkiln.weights.loading import account_for_unused, opened_weights, require_all_set

_BUDGETS = {"cpu": 1024, "cuda": 32_768}
_TEXT_HALF = ("text_model.", "text_projection.", "visual_projection.", "logit_")
# These come after the features, or belong to another input.
_KNOWN_PARTS = re.compile(r"text_\w+|logit_\w+|visual_projection|\w*classifier|\w*decoder|pooler")


class FeatureModel:
    tokens_at_once = 1 << 17
    smaller = "Lower the size in the model's processor, or use a device with more memory."

    def __init__(self, setup: Setup, settings: MediaSettings) -> None:
        self.device = devices.choose_device(settings.device)
        self.budget = settings.patch_budget or _BUDGETS[self.device.type]
        self._setup = setup
        self._store_dtype: torch.dtype = getattr(torch, tensor_dtype(setup["store_dtype"]))
        with planned_weights(setup) as paths:
            self._processor, blank = Processor(setup), blank_model(setup)
            width = getattr(tower_of(blank).config, "hidden_size", None)
            self.dtype = devices.choose_dtype(settings.compute_dtype, self.device, width)
            self._tower = _load(blank, paths, setup, self.dtype).to(self.device)
        self._exact = self._tower if self.dtype == torch.float32 else in_float32(self._tower)
        self._fast = with_fast_products(self._tower)
        for layer in (one for one in self._fast.modules() if isinstance(one, nn.LayerNorm)):
            layer.register_forward_pre_hook(lambda *_: stop_if_abandoned())

    def read(self, file: Readable, rows: Sequence[Row], stop: Event | None) -> list[Tensors]:
        with viewed_image(file, stop) as image:
            return [self._processor(image)]

    def encode(self, batch: Tensors) -> Tensors:
        embeds = forward(self._fast, _as(batch, self.dtype), self._setup)
        return {"embeds": embeds.to(self._store_dtype)}

    def check(self, row: Row, inputs: Tensors, encoded: Tensors) -> Check:
        """Against transformers' own model, on that picture alone."""
        batch = {name: one[None].to(self.device) for name, one in inputs.items()}
        half = self.dtype != torch.float32

        def judged(embeds: Tensor) -> Tensor:
            # In half precision single tokens may stray, and a feature map has no tokens.
            return embeds.flatten() if half or embeds.ndim > 2 else embeds

        def rounded(draw: int) -> Tensor:
            moved = batch | {"pixel_values": dithered(batch["pixel_values"], draw, self.dtype)}
            return judged(forward(self._tower, _as(moved, self.dtype), self._setup)[0])

        exact = judged(forward(self._exact, batch, self._setup)[0])
        expected = Expected(exact, limit_for(self._store_dtype), rounded if half else None)
        return agreement(row.id, judged(encoded["embeds"]), expected)


def _load(blank: Any, paths: list[Path], setup: Setup, dtype: torch.dtype) -> nn.Module:
    folder, may_change = paths[0].parent, setup["model"]["commit"] is None
    with loading(f"the model in {folder}"), opened_weights(paths, may_change=may_change) as weights:
        whole, report = type(blank).from_pretrained(
            None,
            state_dict=weights,
            config=blank.config,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    pooled = setup["output"] == "pooled"
    if pooled and any(key.startswith("pooler.") for key in report["missing_keys"]):
        raise InputError(
            f"{folder} has no weights for a pooled output, as is usual for a classifier. Use "
            "--output hidden: its first token is the one that the classifier reads."
        )
    idle = _TEXT_HALF if pooled else (*_TEXT_HALF, "pooler.")
    require_all_set(folder, report, idle)
    account_for_unused(folder, whole, report["unexpected_keys"], idle, _KNOWN_PARTS)
    if (tower := tower_of(whole)) is not whole:
        others = [name for name, _ in whole.named_children() if name != "vision_model"]
        log.info("Only vision_model is used, without %s.", ", ".join(others))
    return tower.eval().requires_grad_(False)


def _as(batch: Tensors, dtype: torch.dtype) -> Tensors:
    return {name: one.to(dtype) if one.is_floating_point() else one for name, one in batch.items()}
