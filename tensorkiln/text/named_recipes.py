"""What each known pipeline computes when it is called with its defaults."""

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

RECIPES: dict[str, dict[str, Any]] = {
    "moss-image": {},
    "z-image": {"template": "chat", "max_length": 512, "layer": [-2]},
    "qwen-image": {"template": _QWEN_IMAGE_TEMPLATE, "max_length": 34 + 512, "drop_tokens": 34},
    "flux2-klein": {
        "template": "chat",
        "template_arguments": {"enable_thinking": False},
        "max_length": 512,
        "padding": "masked",
        "layer": [9, 18, 27],
    },
    "flux-t5": _UNMASKED_T5 | {"max_length": 512, "subfolder": "text_encoder_2"},
    "sd3-t5": _UNMASKED_T5 | {"max_length": 256, "subfolder": "text_encoder_3"},
    # The pipeline pads, but CLIP is causal and pools at the end of the text: no pad reaches that.
    "flux-clip": {"template": "none", "output": "pooled"},
    "wan": {"template": "none", "max_length": 512, "clean": "wan"},
}

# By `_class_name` in model_index.json. Those that also show images to the encoder are not here.
PIPELINES = {
    name: recipes
    for recipes, names in {
        ("z-image",): ("ZImagePipeline", "ZImageImg2ImgPipeline", "ZImageInpaintPipeline"),
        ("qwen-image",): (
            "QwenImagePipeline",
            "QwenImageImg2ImgPipeline",
            "QwenImageInpaintPipeline",
        ),
        ("flux2-klein",): ("Flux2KleinPipeline", "Flux2KleinKVPipeline"),
        ("flux-t5", "flux-clip"): (
            "FluxPipeline",
            "FluxImg2ImgPipeline",
            "FluxInpaintPipeline",
            "FluxFillPipeline",
            "FluxControlPipeline",
            "FluxKontextPipeline",
        ),
        ("sd3-t5",): (
            "StableDiffusion3Pipeline",
            "StableDiffusion3Img2ImgPipeline",
            "StableDiffusion3InpaintPipeline",
        ),
        ("wan",): ("WanPipeline", "WanImageToVideoPipeline", "WanVACEPipeline"),
    }.items()
    for name in names
}


def recipe_of_pipeline(source: ModelSource, subfolder: str | None) -> dict[str, Any]:
    """The recipe that the model's own model_index.json calls for, or else the default."""
    if "model_index.json" not in source.files:
        return {}
    pipeline = str(source.json("model_index.json").get("_class_name"))
    names = [
        name
        for name in PIPELINES.get(pipeline, ())
        if subfolder in (None, RECIPES[name].get("subfolder", "text_encoder"))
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
    return RECIPES[names[0]]
