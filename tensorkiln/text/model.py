"""Loading a text encoder, and its plain forward pass: the reference for every faster way."""

import copy
from importlib.util import find_spec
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

from tensorkiln.compute.devices import to_device
from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.wording import some
from tensorkiln.text.model_files import loading
from tensorkiln.text.recipe import Recipe

# Parts that no text's hidden states pass through.
_UNUSED = (
    *("visual.", "vision_tower.", "vision_model.", "multi_modal_projector."),
    *("visual_projection.", "text_projection.", "logit_scale", "logit_bias"),
)


def load_model(
    folder: Path, config: PreTrainedConfig, recipe: Recipe, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    # For T5 and its kin, this class leaves the decoder out.
    encoder_only = type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING
    loader: Any = AutoModelForTextEncoding if encoder_only else AutoModel
    if encoder_only:  # T5Gemma's encoder refuses a config that still speaks of a decoder
        config = copy.deepcopy(config)
        config.is_encoder_decoder = False
    unused: tuple[str, ...] = _UNUSED if recipe.output == "pooled" else (*_UNUSED, "pooler.")
    # With accelerate, each weight goes from its file to the GPU; without, all stop at the CPU.
    direct = device.type == "cuda" and find_spec("accelerate")
    with loading(f"the model in {folder}"):
        try:
            model, report = loader.from_pretrained(
                folder,
                config=config,
                dtype=dtype,
                device_map=device if direct else None,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                trust_remote_code=False,
            )
            if model.config.is_encoder_decoder:
                model, unused = model.get_encoder(), (*unused, "decoder.")
            elif hasattr(model, "text_model") and hasattr(model, "logit_scale"):  # CLIP, SigLIP
                model = model.text_model
            loaded: PreTrainedModel = model.to(device).eval().requires_grad_(False)
        except torch.OutOfMemoryError as error:
            raise KilnError(
                f"The weights in {folder} do not fit on {device}. Free its memory, or use a "
                "larger device."
            ) from error
    unset = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if random := sorted(key for key in unset if not key.startswith(unused)):
        raise InputError(
            f"{folder} leaves these weights randomly initialised, since they are missing or have "
            f"another shape: {some(random)}. Use the checkpoint that belongs to this config.json."
        )
    return loaded


@torch.inference_mode()
def plain_pass(model: PreTrainedModel, ids: list[int], recipe: Recipe) -> torch.Tensor:
    """One prompt through the whole model, with nothing shared, padded or skipped."""
    inputs = token_inputs([ids], model.device)
    return pick_states(model(**inputs, output_hidden_states=recipe.layer is not None), recipe)[0]


def token_inputs(rows: Any, device: torch.device) -> dict[str, torch.Tensor]:
    """The ids and the mask, from rows in which a masked token is `~id`."""
    tokens = to_device(rows, device)
    visible = tokens >= 0
    return {"input_ids": tokens.where(visible, ~tokens), "attention_mask": visible.long()}


def pick_states(output: Any, recipe: Recipe) -> torch.Tensor:
    """`[rows, length, width]`. A pooled output has the length 1."""
    if recipe.layer:
        return torch.cat([output.hidden_states[layer] for layer in recipe.layer], dim=-1)
    if recipe.output == "pooled" and output.get("pooler_output") is None:
        raise InputError("This model has no pooled output. Use --output hidden.")
    states: torch.Tensor = (
        output.pooler_output[:, None] if recipe.output == "pooled" else output.last_hidden_state
    )
    return states
