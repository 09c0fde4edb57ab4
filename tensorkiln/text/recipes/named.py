"""What each known pipeline computes when it is called with its defaults."""

from dataclasses import dataclass
from typing import Any

_QWEN_IMAGE_TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, "
    "quantity, text, spatial relationships of the objects and background:<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
_UNMASKED = {"template": "none", "padding": "unmasked"}


@dataclass(frozen=True)
class NamedRecipe:
    fields: dict[str, Any]
    pipelines: tuple[str, ...] = ()
    """By `_class_name` in model_index.json. None that also shows images to the encoder."""
    model_types: tuple[str, ...] = ()
    """Of the encoder that those pipelines have."""
    by_default: bool = True
    """False for one that came after its pipelines had a default, which caches still rest on."""

    @property
    def subfolder(self) -> str:
        return str(self.fields.get("subfolder", "text_encoder"))


def _variants(family: str, *others: str) -> tuple[str, ...]:
    return tuple(f"{family}{variant}Pipeline" for variant in ("", *others))


_EDITS = ("Img2Img", "Inpaint")
_CONTROL_NETS = ("ControlNet", "ControlNetInpaint")
_FLUX = _variants(
    "Flux",
    *(*_EDITS, *_CONTROL_NETS, "ControlNetImg2Img", "Fill", "Kontext", "KontextInpaint"),
    *("Control", "ControlImg2Img", "ControlInpaint"),
)

_SD = _variants("StableDiffusion", *_EDITS, "ControlNet", "ControlNetImg2Img", "ControlNetInpaint")
_SDXL = _variants("StableDiffusionXL", *_EDITS, "ControlNet", "ControlNetImg2Img")
_SD3 = _variants(
    "StableDiffusion3", *_EDITS, "ControlNet", "ControlNetInpainting", "PAG", "PAGImg2Img"
)


def _clip(pipelines: tuple[str, ...], **fields: Any) -> NamedRecipe:
    return NamedRecipe(_UNMASKED | fields, pipelines, ("clip_text_model",), by_default=False)


RECIPES = {
    "moss-image": NamedRecipe({}),
    "z-image": NamedRecipe(
        {"template": "chat", "max_length": 512, "layer": [-2]},
        _variants("ZImage", *_EDITS, *_CONTROL_NETS),
        ("qwen3",),
    ),
    "qwen-image": NamedRecipe(
        {"template": _QWEN_IMAGE_TEMPLATE, "max_length": 34 + 512, "drop_tokens": 34},
        _variants("QwenImage", *_EDITS, *_CONTROL_NETS),
        ("qwen2_5_vl", "qwen2_5_vl_text"),
    ),
    "flux2-klein": NamedRecipe(
        {
            "template": "chat",
            "template_arguments": {"enable_thinking": False},
            "max_length": 512,
            "padding": "masked",
            "layer": [9, 18, 27],
        },
        _variants("Flux2Klein", "KV", "Inpaint"),
        ("qwen3",),
    ),
    "flux-t5": NamedRecipe(
        _UNMASKED | {"max_length": 512, "subfolder": "text_encoder_2"}, _FLUX, ("t5",)
    ),
    # The pipeline pads, but CLIP is causal and pools at the end of the text: no pad reaches that.
    "flux-clip": NamedRecipe(
        {"template": "none", "output": "pooled"}, _FLUX, ("clip_text_model", "clip")
    ),
    "sd3-t5": NamedRecipe(
        _UNMASKED | {"max_length": 256, "subfolder": "text_encoder_3"},
        _SD3,
        ("t5",),
    ),
    "wan": NamedRecipe(
        {"template": "none", "max_length": 512, "clean": "wan"},
        _variants("Wan", "ImageToVideo", "VideoToVideo", "VACE", "Animate"),
        ("umt5",),
    ),
    "sd-clip": _clip(_SD),
    "sdxl-clip-l": _clip(_SDXL, layer=[-2]),
    "sdxl-clip-g": _clip(_SDXL, layer=[-2], text_embeds=True, subfolder="text_encoder_2"),
    "sd3-clip-l": _clip(_SD3, layer=[-2], text_embeds=True),
    "sd3-clip-g": _clip(_SD3, layer=[-2], text_embeds=True, subfolder="text_encoder_2"),
}


# The first release gave every other pipeline the default recipe.
KNOWN_AT_FIRST = {
    *_variants("ZImage", *_EDITS),
    *_variants("QwenImage", *_EDITS),
    *_variants("Flux2Klein", "KV"),
    *_variants("Flux", *_EDITS, "Fill", "Control", "Kontext"),
    *_variants("StableDiffusion3", *_EDITS),
    *_variants("Wan", "ImageToVideo", "VACE"),
}


def recipes_of(pipeline: object, *, by_default: bool = False) -> list[str]:
    """By the pipeline's class. With `by_default`, only those that need not be asked for."""
    return [
        name
        for name, recipe in RECIPES.items()
        if pipeline in recipe.pipelines and (recipe.by_default or not by_default)
    ]
