"""An image encoder and its processor as transformers builds them, and the plain pass."""

import inspect
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedModel

# At the package's top level, transformers 5.17 offers this only with torchvision.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from tensorkiln.core.errors import InputError
from tensorkiln.store.format.rows import Setup
from tensorkiln.vision.model_files import config_folder
from tensorkiln.weights.files import loading

Tensors = dict[str, Tensor]

_OTHER_NAMES = {"pixel_attention_mask": "attention_mask"}  # SigLIP 2's tower


def blank_model(setup: Setup) -> PreTrainedModel:
    """On the `meta` device."""
    folder = config_folder(setup)
    with loading(f"the model in {folder}"), torch.device("meta"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.model_type == "vit_mae":  # it would hide patches at random
            config.mask_ratio = 0.0
        model: PreTrainedModel = AutoModel.from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
    arguments = _arguments(tower_of(model))
    if "pixel_values" not in arguments or "input_ids" in arguments:
        raise InputError(
            f"{setup['model']['name']} is a {type(model).__name__}, which is not an image encoder "
            "that works without text. Give one such as DINOv2, SigLIP, CLIP or ViT."
        )
    model.eval()
    return model


def tower_of(model: nn.Module) -> nn.Module:
    """Of CLIP, SigLIP and their kin, the half that reads pictures."""
    both = hasattr(model, "vision_model") and hasattr(model, "text_model")
    return model.get_submodule("vision_model") if both else model


class Processor:
    def __init__(self, setup: Setup) -> None:
        folder = config_folder(setup)
        with loading(f"the image processor in {folder}"):
            # Pillow's, so that the tensors do not depend on whether torchvision is installed.
            self._processor = AutoImageProcessor.from_pretrained(
                folder, backend="pil", trust_remote_code=False
            )

    def __call__(self, image: Image.Image) -> Tensors:
        """With no batch axis."""
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        inputs = self._processor(images=rgb, return_tensors="pt")
        return {name: one[0] for name, one in inputs.items() if isinstance(one, Tensor)}


@torch.inference_mode()
def forward(tower: Any, batch: Tensors, setup: Setup) -> Tensor:
    """The output that the setup asks for."""
    accepted, layers = _arguments(tower), setup["layer"]
    inputs = {n if n in accepted else _OTHER_NAMES.get(n, n): one for n, one in batch.items()}
    if getattr(tower.config, "model_type", "") == "vit_mae":  # or it would shuffle them
        count, pixels = tower.embeddings.patch_embeddings.num_patches, batch["pixel_values"]
        inputs["noise"] = torch.arange(count, device=pixels.device).expand(len(pixels), -1)
    output = tower(**inputs, output_hidden_states=bool(layers))
    name = setup["model"]["name"]
    if setup["output"] == "pooled":
        if output.get("pooler_output") is None:
            raise InputError(f"{name} has no pooled output. Use --output hidden.")
        pooled: Tensor = output.pooler_output.flatten(1)
        return pooled
    if not layers:
        if output.get("last_hidden_state") is None:
            raise InputError(f"{name} has no last_hidden_state. Choose a state with --layer.")
        last: Tensor = output.last_hidden_state
        return last
    count = len(output.get("hidden_states") or ())
    if outside := [layer for layer in layers if not -count <= layer < count]:
        raise InputError(
            f"--layer {outside[0]}: {name} has {count} hidden states. "
            f"Choose from 0 to {count - 1}, or count from the end with -1."
        )
    states = [output.hidden_states[layer] for layer in layers]
    if len({one.shape for one in states}) > 1:
        shapes = " and ".join(str(list(one.shape[1:])) for one in states)
        raise InputError(f"--layer: these states have the shapes {shapes}. Cache each on its own.")
    return torch.cat(states, dim=-1 if states[0].ndim == 3 else 1)


def _arguments(tower: nn.Module) -> set[str]:
    return set(inspect.signature(tower.forward).parameters)
