"""The caches that a set needs: from its settings and the pipeline's `model_index.json`."""

from dataclasses import asdict
from typing import Any, NamedTuple

from pydantic import ValidationError

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.records import Json
from tensorkiln.core.hub import PIPELINE_INDEX, ModelSource, find_model
from tensorkiln.core.progress import log
from tensorkiln.core.settings import invalid_fields
from tensorkiln.core.wording import listing
from tensorkiln.sources.prompts.settings import Dataset
from tensorkiln.store.format.rows import Setup
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.settings import CacheSettings
from tensorkiln.text.pipeline import PROMPTS
from tensorkiln.text.recipes.named import RECIPES, recipes_of
from tensorkiln.text.settings import EmbedSettings
from tensorkiln.training.families import FAMILIES
from tensorkiln.training.format import CACHES, FEATURES, LATENTS
from tensorkiln.training.settings import PrepareSettings
from tensorkiln.vision.latents import pipeline as latents
from tensorkiln.vision.latents.settings import LatentOptions, LatentSettings
from tensorkiln.vision.pipeline import MEDIA
from tensorkiln.vision.settings import MediaSettings

_SHARED = {"store_dtype", "shard_size", "device", "compute_dtype", "on_error", "max_skipped"}
_SUPPORTED = "SD 1.5, SDXL, SD3, FLUX.1, FLUX.2 klein, Qwen-Image, Z-Image and Wan"


class Part(NamedTuple):
    name: str
    pipeline: Pipeline
    settings: CacheSettings


def find_parts(settings: PrepareSettings, earlier: Setup) -> tuple[list[Part], Json]:
    """The latents come first, and a text cache second. With them, what readers need to know."""
    source = find_model(settings.pipeline, settings.revision, earlier.get("model"))
    name, index = _family(source)
    family, length = FAMILIES[name], settings.max_sequence_length
    facts: Json = {"model": asdict(source), "family": name, "copies": settings.copies()}
    model = {"model": source.name, "revision": source.commit}
    options = settings.model_dump(include=set(LatentOptions.model_fields), exclude_unset=True)
    parts = [
        Part(LATENTS, latents.LATENTS, _cache(LatentSettings, settings, LATENTS, model | options))
    ]
    if length and not family.main:
        log.warning("--max-sequence-length is not used: CLIP always takes its 77 tokens.")
    for recipe in family.recipes:
        own, fields = model | {"recipe": recipe}, RECIPES[recipe].fields
        if recipe == family.main:
            facts["length"] = length or fields["max_length"] - fields.get("drop_tokens", 0)
            own["max_length"] = facts["length"] + fields.get("drop_tokens", 0)
        if recipe == "sd3-t5" and not any(index.get(RECIPES[recipe].subfolder) or ()):
            # Saved without T5, the pipeline puts zeros in its place.
            facts["width"] = source.json("transformer/config.json").get("joint_attention_dim", 4096)
            continue
        parts.append(Part(recipe, PROMPTS, _cache(EmbedSettings, settings, recipe, own)))
    if settings.features:
        own = {"model": settings.features}
        parts.append(Part(FEATURES, MEDIA, _cache(MediaSettings, settings, FEATURES, own)))
        if settings.mirror:
            log.warning("--mirror does not reach the features: they are of the picture as it is.")
    vae = source.json("vae/config.json") if "vae/config.json" in source.files else {}
    facts["vae"] = {key: vae.get(key) for key in ("scaling_factor", "shift_factor")}
    return parts, facts


def sources_of(settings: PrepareSettings) -> list[tuple[Pipeline, CacheSettings]]:
    """Enough to list the pictures and the captions, without a look at the pipeline."""
    kinds = (MEDIA, MediaSettings), (PROMPTS, EmbedSettings)
    return [(pipeline, _cache(kind, settings, "", {"model": ""})) for pipeline, kind in kinds]


def _cache(kind: Any, settings: PrepareSettings, name: str, own: Json) -> CacheSettings:
    own = own | settings.model_dump(include=_SHARED, exclude_unset=True)
    own |= {"out": (settings.caches or settings.out / CACHES) / name}
    own |= {"prune": True, "skip_index": True}
    try:
        if kind is not EmbedSettings:
            where = settings.model_dump(include={"media_column", "media_root"})
            pictures: CacheSettings = kind(media=settings.data, **own | where).with_captions(
                settings.encoding
            )
            return pictures
        how = settings.model_dump(include={"prompt_column", "encoding"})
        dataset = Dataset(settings.media_column, settings.caption_lines, settings.default_caption)
        return EmbedSettings(prompts=settings.data, **own | how).of_dataset(dataset)
    except ValidationError as error:
        raise InputError(listing("Check the options:", invalid_fields(error))) from None


def _family(source: ModelSource) -> tuple[str, Json]:
    if PIPELINE_INDEX not in source.files:
        raise InputError(
            f"{source.name} has no {PIPELINE_INDEX}. Give a whole diffusers pipeline. For a "
            "single file, use diffusers' from_single_file and save_pretrained."
        )
    index = source.json(PIPELINE_INDEX)
    own = set(recipes_of(index.get("_class_name")))
    if not (name := next((n for n, one in FAMILIES.items() if set(one.recipes) == own), None)):
        raise InputError(
            f"{source.name} is a {index.get('_class_name')}, and sets are made for {_SUPPORTED}. "
            "For another pipeline, make its caches with embed-latents and embed."
        )
    if any(index.get("image_encoder") or ()):
        log.warning("The image_encoder of %s is not used.", source.name)
    return name, index
