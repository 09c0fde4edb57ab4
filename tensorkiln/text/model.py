"""Loading a text encoder, and its plain forward pass: the reference for every faster way."""

import copy
import re
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForTextEncoding,
    CLIPTextModelWithProjection,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.quantizers.auto import AutoHfQuantizer

from tensorkiln.compute.devices import to_device
from tensorkiln.compute.kernels import hide_kernels_from_transformers
from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.progress import log
from tensorkiln.core.wording import some
from tensorkiln.text.model_files import ModelFiles, weights_folder
from tensorkiln.text.recipes.recipe import Recipe
from tensorkiln.weights.files import (
    UNQUANTISED,
    is_quantised,
    loading,
    require_plain_weights,
)
from tensorkiln.weights.loading import account_for_unused, opened_weights, require_all_set

hide_kernels_from_transformers()

# Parts that no text's hidden states pass through.
_UNUSED = (
    *("visual.", "vision_tower.", "vision_model.", "multi_modal_projector."),
    *("visual_projection.", "text_projection.", "logit_scale", "logit_bias"),
)
# These predict tokens from the hidden states, or read pictures and sound.
_KNOWN_PARTS = re.compile(
    r"lm_\w+|cls|predictions|vocab_\w+|embed_out|final_logits_bias|decoder|mtp|pooler"
    r"|(vis|audio|multi_modal|embed_vision|embed_audio)\w*|logit_\w+"
)


def load_model(
    source: ModelSource,
    files: ModelFiles,
    config: PreTrainedConfig,
    recipe: Recipe,
    device: torch.device,
    dtype: torch.dtype,
) -> PreTrainedModel:
    """With its head, if the recipe stores log-probabilities."""
    folder, settings = weights_folder(source, files), source.json(files.config)
    paths = [source.path(file) for file in files.weights]
    require_plain_weights(paths, settings)
    # For T5 and its kin, this class leaves the decoder out.
    encoder_only = type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING
    loader: Any = AutoModelForTextEncoding if encoder_only else AutoModel
    if encoder_only:  # T5Gemma's encoder refuses a config that still speaks of a decoder
        config = copy.deepcopy(config)
        config.is_encoder_decoder = False
    unused: tuple[str, ...] = _UNUSED if recipe.uses_pooler else (*_UNUSED, "pooler.")
    if recipe.text_embeds:
        loader, unused = CLIPTextModelWithProjection, ()
    if recipe.top_logprobs:
        loader, unused = AutoModelForCausalLM, (*unused, *(f"model.{part}" for part in unused))
    # With accelerate, each weight goes from its file to the GPU; without, all stop at the CPU.
    direct = device.type == "cuda" and find_spec("accelerate")
    may_change = source.commit is None
    place: Path | None
    weights: dict[str, Any]
    with loading(f"the model in {folder}"), ExitStack() as reading:
        if is_quantised(settings):  # some quantisers read the files themselves
            _require_known_quantisation(folder, config)
            place, weights = folder, {"disable_mmap": may_change, "trust_remote_code": False}
        else:
            with torch.device("meta"):  # only a model's own class takes a state dict
                own = recipe.text_embeds
                blank = (
                    loader(config) if own else loader.from_config(config, trust_remote_code=False)
                )
            loader, config = type(blank), blank.config
            opened = reading.enter_context(opened_weights(paths, may_change=may_change))
            place, weights = None, {"state_dict": opened}
        try:
            whole, report = loader.from_pretrained(
                place,
                **weights,
                config=config,
                dtype=dtype,
                device_map=device if direct else None,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
            model = whole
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
    if recipe.top_logprobs and "lm_head.weight" in report["missing_keys"]:
        raise InputError(
            f"{folder} has no lm_head. Use the whole language model, or drop --top-logprobs."
        )
    require_all_set(folder, report, unused)
    account_for_unused(folder, whole, report["unexpected_keys"], unused, _KNOWN_PARTS)
    named = settings.get("architectures") or []
    if (foreign := sorted(set(named) - set(dir(transformers)))) and not settings.get("auto_map"):
        log.warning(
            "%s was saved as %s, which transformers does not have. Its %s runs in that place: "
            "check that the two compute the same.",
            folder,
            some(foreign),
            type(whole).__name__,
        )
    return loaded


def _require_known_quantisation(folder: Path, config: PreTrainedConfig) -> None:
    """transformers passes over one that it does not know, and loads the packed values as such."""
    parts = (config, config.get_text_config())
    stated = next(filter(None, (getattr(part, "quantization_config", None) for part in parts)))
    named = any(stated.get(key) for key in ("quant_method", "load_in_8bit", "load_in_4bit"))
    if not (named and AutoHfQuantizer.supports_quant_method(stated)):
        raise InputError(
            f"The weights in {folder} are quantised in a way that transformers does not know "
            f"(quantization_config: {stated.get('quant_method', 'no quant_method')}). {UNQUANTISED}"
        )


@torch.inference_mode()
def plain_pass(model: PreTrainedModel, ids: list[int], recipe: Recipe) -> torch.Tensor:
    """One prompt through the whole model, with nothing shared, padded or skipped."""
    inputs: dict[str, Any] = token_inputs([ids], model.device)
    if recipe.conversations:  # they are long, and the keys of all layers would be held for nothing
        inputs["use_cache"] = False
    return pick_states(model(**inputs, output_hidden_states=recipe.layer is not None), recipe)[0]


def token_inputs(rows: Any, device: torch.device) -> dict[str, torch.Tensor]:
    """The ids and the mask, from rows in which a masked token is `~id`."""
    tokens = to_device(rows, device)
    visible = tokens >= 0
    return {"input_ids": tokens.where(visible, ~tokens), "attention_mask": visible.long()}


def pick_states(output: Any, recipe: Recipe) -> torch.Tensor:
    """`[rows, length, width]`. The model's own pooled output has the length 1."""
    if recipe.uses_pooler and output.get("pooler_output") is None:
        raise InputError("This model has no pooled output. Use --output hidden.")
    if recipe.layer:
        for_head = [output.last_hidden_state] if recipe.top_logprobs else []
        states = torch.cat([output.hidden_states[layer] for layer in recipe.layer] + for_head, -1)
    else:
        states = output.pooler_output[:, None] if recipe.uses_pooler else output.last_hidden_state
    return beside_each(states, output.text_embeds) if recipe.text_embeds else states


def beside_each(states: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
    return torch.cat([states, vector[..., None, :].expand(*states.shape[:-1], -1)], dim=-1)
