"""What a VAE's config says of its latents' shape, and how its pipeline normalises them."""

from typing import Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.records import Json
from tensorkiln.core.hub import PIPELINE_INDEX, ModelSource
from tensorkiln.core.progress import log
from tensorkiln.core.settings import invalid_fields
from tensorkiln.core.wording import listing

Normalisation = Literal["scale", "shift", "statistics_and_scale", "statistics", "batch_norm"]

FORMULAS: dict[Normalisation, str] = {
    "scale": "z * scaling_factor",
    "shift": "(z - shift_factor) * scaling_factor",
    "statistics_and_scale": "(z - latents_mean) * scaling_factor / latents_std",
    "statistics": "(z - latents_mean) / latents_std",
    "batch_norm": "2 x 2 patches, less bn's running mean, over its deviation",
}
# The start of a pipeline's class -> what it may apply, the first that its VAE has the numbers for.
_PIPELINES: dict[str, tuple[Normalisation, ...]] = {
    "StableDiffusionXL": ("statistics_and_scale", "scale"),
    "StableDiffusion3": ("shift",),
    "StableDiffusion": ("scale",),
    "Flux2": ("batch_norm",),
    "Flux": ("shift",),
    "ZImage": ("shift",),
    "QwenImage": ("statistics",),
    "Wan": ("statistics",),
}
_CLASSES = ("AutoencoderKL", "AutoencoderKLFlux2", "AutoencoderKLQwenImage", "AutoencoderKLWan")


class VaeFamily(BaseModel, frozen=True):
    vae_class: str
    normalisation: Normalisation
    channels: PositiveInt
    stride: PositiveInt
    """The pixels along a side of one stored latent."""
    step: PositiveInt
    """The same for a token of the transformer, which may join 2 x 2 latents."""
    time_axis: bool = False
    time_stride: PositiveInt | None = None
    """None for a VAE that takes no videos."""


def find_config(model: ModelSource) -> str:
    for file in ("vae/config.json", "config.json"):
        if file in model.files:
            return file
    raise InputError(
        f"{model.name} has neither vae/config.json nor config.json. Give a diffusers pipeline or "
        "its VAE's folder. For a single file, use diffusers' from_single_file and save_pretrained."
    )


def read_family(model: ModelSource, file: str) -> VaeFamily:
    config = {key: value for key, value in model.json(file).items() if value is not None}
    if (name := config.get("_class_name")) not in _CLASSES:
        raise InputError(
            f"{model.name}/{file} describes {name or 'no model of diffusers'}. The VAEs that are "
            f"supported are {', '.join(_CLASSES)}."
        )
    headline = f"{model.name}/{file} cannot be followed. Restore the model's own:"
    try:
        shape = _shape(name, config)
        return VaeFamily(vae_class=name, normalisation=_normalisation(model, name, config), **shape)
    except ValidationError as error:
        raise InputError(listing(headline, invalid_fields(error))) from None
    except (TypeError, LookupError) as error:
        raise InputError(listing(headline, [str(error)])) from None


def _shape(name: str, config: Json) -> Json:
    """The defaults are those of diffusers' classes."""
    patch = config.get("patch_size", 1) if name == "AutoencoderKLWan" else 1
    if (planes := config.get("in_channels", config.get("input_channels", 3))) != 3 * patch**2:
        raise LookupError(f"it takes {planes} channels, and only RGB is supported")
    if name == "AutoencoderKL":
        stride = 2 ** (len(config.get("block_out_channels", [64])) - 1)
        return {"channels": config.get("latent_channels", 4), "stride": stride, "step": 2 * stride}
    if name == "AutoencoderKLFlux2":
        stride = 2 ** len(config.get("block_out_channels", range(4)))
        if config.get("patch_size", [2, 2]) != [2, 2]:
            raise LookupError("the pipelines work only with a patch_size of 2 x 2")
        return {"channels": 4 * config.get("latent_channels", 32), "stride": stride, "step": stride}
    stride = patch * 2 ** (len(config.get("dim_mult", range(4))) - 1)
    halvings = sum(config.get("temperal_downsample", [False, True, True]))
    return {
        "channels": config.get("z_dim", 16),
        "stride": stride,
        "step": 2 * stride,
        "time_axis": True,
        # Whatever its config says, diffusers' class takes frames in fours.
        "time_stride": 4 if name == "AutoencoderKLWan" and halvings == 2 else None,
    }


def _normalisation(model: ModelSource, name: str, config: Json) -> Normalisation:
    possible: list[Normalisation] = ["batch_norm" if name.endswith("Flux2") else "statistics"]
    if name == "AutoencoderKL":
        possible = ["shift"] if "shift_factor" in config else []
        if {"latents_mean", "latents_std"} <= config.keys():
            possible.append("statistics_and_scale")
        possible.append("scale")
    pipeline = (
        str(model.json(PIPELINE_INDEX).get("_class_name")) if PIPELINE_INDEX in model.files else ""
    )
    known = next((ways for start, ways in _PIPELINES.items() if pipeline.startswith(start)), None)
    if known is None:
        if len(possible) > 2:
            raise LookupError("it has both shift_factor and latents_mean, and no pipeline chooses")
        if pipeline:
            log.warning(
                "%s is not a pipeline that tensorkiln knows. Its latents are stored as %s: check "
                "that it takes them so.",
                *(pipeline, FORMULAS[possible[0]]),
            )
        return possible[0]
    if not (chosen := next((way for way in known if way in possible), None)):
        raise LookupError(f"{pipeline} takes {FORMULAS[known[0]]}, which this VAE cannot give")
    for way in possible[: possible.index(chosen)]:
        log.warning(
            "%s does not apply its VAE's %s, so neither does this.", pipeline, FORMULAS[way]
        )
    return chosen
