"""What each known pipeline computes when it is called with its defaults."""

from dataclasses import dataclass
from typing import Any

from tensorkiln.core.errors import InputError
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.progress import log

_QWEN_IMAGE_TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, "
    "quantity, text, spatial relationships of the objects and background:<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
_UNMASKED_T5 = {"template": "none", "padding": "unmasked"}


@dataclass(frozen=True)
class NamedRecipe:
    fields: dict[str, Any]
    pipelines: tuple[str, ...] = ()
    """By `_class_name` in model_index.json. None that also shows images to the encoder."""


def _variants(family: str, *others: str) -> tuple[str, ...]:
    return tuple(f"{family}{variant}Pipeline" for variant in ("", *others))


_FLUX = _variants("Flux", "Img2Img", "Inpaint", "Fill", "Control", "Kontext")

RECIPES = {
    "moss-image": NamedRecipe({}),
    "z-image": NamedRecipe(
        {"template": "chat", "max_length": 512, "layer": [-2]},
        _variants("ZImage", "Img2Img", "Inpaint"),
    ),
    "qwen-image": NamedRecipe(
        {"template": _QWEN_IMAGE_TEMPLATE, "max_length": 34 + 512, "drop_tokens": 34},
        _variants("QwenImage", "Img2Img", "Inpaint"),
    ),
    "flux2-klein": NamedRecipe(
        {
            "template": "chat",
            "template_arguments": {"enable_thinking": False},
            "max_length": 512,
            "padding": "masked",
            "layer": [9, 18, 27],
        },
        _variants("Flux2Klein", "KV"),
    ),
    "flux-t5": NamedRecipe(
        _UNMASKED_T5 | {"max_length": 512, "subfolder": "text_encoder_2"}, _FLUX
    ),
    # The pipeline pads, but CLIP is causal and pools at the end of the text: no pad reaches that.
    "flux-clip": NamedRecipe({"template": "none", "output": "pooled"}, _FLUX),
    "sd3-t5": NamedRecipe(
        _UNMASKED_T5 | {"max_length": 256, "subfolder": "text_encoder_3"},
        _variants("StableDiffusion3", "Img2Img", "Inpaint"),
    ),
    "wan": NamedRecipe(
        {"template": "none", "max_length": 512, "clean": "wan"},
        _variants("Wan", "ImageToVideo", "VACE"),
    ),
}


def recipe_of_pipeline(source: ModelSource, subfolder: str | None) -> dict[str, Any]:
    """The recipe that the model's own model_index.json calls for, or else the default."""
    if "model_index.json" not in source.files:
        return {}
    pipeline = str(source.json("model_index.json").get("_class_name"))
    names = [
        name
        for name, recipe in RECIPES.items()
        if pipeline in recipe.pipelines
        and subfolder in (None, recipe.fields.get("subfolder", "text_encoder"))
    ]
    if len(names) > 1:
        raise InputError(
            f"{source.name} is a {pipeline}, which has several text encoders. Choose one for "
            f"this cache: {' or '.join(f'--recipe {name}' for name in names)}."
        )
    if not names:
        log.warning(
            "%s is a %s, and no recipe is known for its %s. The default recipe may not be what "
            "that pipeline computes: compare them, and give --recipe.",
            source.name,
            pipeline,
            subfolder or "text_encoder",
        )
        return {}
    log.info("%s is a %s: using the recipe %s.", source.name, pipeline, names[0])
    return RECIPES[names[0]].fields
