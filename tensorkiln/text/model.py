"""Loading a text encoder, and its plain forward pass: the reference for every faster way."""

from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    AutoModel,
    AutoModelForTextEncoding,
    PreTrainedConfig,
    PreTrainedModel,
)

from tensorkiln.core.errors import InputError, some
from tensorkiln.text.model_files import loading
from tensorkiln.text.recipe import Recipe

# Parts that no text's hidden states pass through.
_UNUSED = ("pooler.", "visual.", "vision_tower.", "multi_modal_projector.")


def load_model(
    folder: Path, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    # For T5 and its kin, this class leaves the decoder out.
    encoder_only = type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING
    loader: Any = AutoModelForTextEncoding if encoder_only else AutoModel
    with loading(f"the model in {folder}"):
        model, report = loader.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
        )
    unset = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if random := sorted(key for key in unset if not key.startswith(_UNUSED)):
        raise InputError(
            f"{folder} leaves these weights randomly initialised, since they are missing or have "
            f"another shape: {some(random)}. Use the checkpoint that belongs to this config.json."
        )
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    loaded: PreTrainedModel = model.to(device).eval().requires_grad_(False)
    return loaded


@torch.inference_mode()
def plain_pass(model: PreTrainedModel, ids: list[int], recipe: Recipe) -> torch.Tensor:
    """One prompt through the whole model, with nothing shared, padded or skipped."""
    tokens = torch.tensor([ids], device=model.device)
    output = model(
        input_ids=tokens,
        attention_mask=torch.ones_like(tokens),
        output_hidden_states=recipe.layer is not None,
    )
    return pick_states(output, recipe)[0]


def pick_states(output: Any, recipe: Recipe) -> torch.Tensor:
    layer = recipe.layer
    states: torch.Tensor = (
        output.last_hidden_state if layer is None else output.hidden_states[layer]
    )
    return states
