"""Choosing the recipe for a model, and saying where the two do not fit."""

from typing import Any

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.hub import PIPELINE_INDEX, ModelSource
from tensorkiln.core.progress import log
from tensorkiln.core.wording import some, suggestion
from tensorkiln.text.model_files import ModelFiles, encoder_folders
from tensorkiln.text.recipes.named import KNOWN_AT_FIRST, RECIPES, recipes_of
from tensorkiln.text.recipes.settings import RecipeSettings
from tensorkiln.text.settings import EmbedSettings

_PROJECTING = ("CLIPTextModelWithProjection", "CLIPModel")


def requested(settings: EmbedSettings, source: ModelSource) -> RecipeSettings:
    """The flags, over the recipe that is given or that the model's pipeline calls for."""
    if settings.recipe is None:
        base = _recipe_of_pipeline(source, settings.subfolder)
    elif isinstance(settings.recipe, str):
        base = RECIPES[settings.recipe].fields
    else:
        base = settings.recipe.model_dump(exclude_none=True)
    flags = settings.model_dump(include=set(RecipeSettings.model_fields), exclude_none=True)
    if "template_arguments" in base and flags.get("template", "chat") != "chat":
        base = base | {"template_arguments": None}
    return RecipeSettings(**base | flags)


def later_recipes(source: ModelSource) -> list[str]:
    """Those that this pipeline gets unasked, and did not get in the first release."""
    pipeline = str(_index(source).get("_class_name"))
    return [] if pipeline in KNOWN_AT_FIRST else recipes_of(pipeline, by_default=True)


def require_fit(
    settings: EmbedSettings,
    wanted: RecipeSettings,
    source: ModelSource,
    files: ModelFiles,
    earlier_subfolder: str | None,
) -> None:
    """Refuse a recipe that is sure to mislead, and name what it leaves out."""
    config, index = source.json(files.config), _index(source)
    folder = files.encoder_folder.rstrip("/")
    if not folder:
        _name_unused_subfolder(settings, wanted, source, earlier_subfolder)
    if isinstance(settings.recipe, str):
        _compare_with_named(settings.recipe, source, config, index)
    if folder and not settings.dataset:  # a set has a cache for each
        _name_other_encoders(settings, source, folder, index)

    # The pipeline loads the class that its index names, whichever one saved the weights.
    entry = index.get(folder)
    classes = entry[1:] if isinstance(entry, list) else config.get("architectures") or []
    if settings.recipe == "sd-clip" and config.get("use_attention_mask") and not settings.padding:
        raise InputError(f"{source.name} has use_attention_mask. Add --padding masked.")
    if wanted.output != "pooled" or not set(classes) & set(_PROJECTING):
        return
    if settings.recipe == "flux-clip" and _PROJECTING[0] in classes:
        raise InputError(
            f"--recipe flux-clip does not fit {source.name}: its encoder is a {_PROJECTING[0]}, "
            "whose vector also passes through text_projection. For that vector, use the "
            "pipeline's own recipe. For the one before the projection, as FLUX takes it, use "
            "--template none --output pooled."
        )
    log.warning(
        "The text_projection of %s is not used: this cache holds pooler_output, not text_embeds.",
        source.name,
    )


def _index(source: ModelSource) -> dict[str, Any]:
    """Offline it may be listed and not downloaded. A recipe that was given can do without it."""
    try:
        return source.json(PIPELINE_INDEX) if PIPELINE_INDEX in source.files else {}
    except KilnError:
        if source.commit is None:
            raise
        return {}


def _recipe_of_pipeline(source: ModelSource, subfolder: str | None) -> dict[str, Any]:
    """The recipe that the model's own model_index.json calls for, or else the default."""
    if PIPELINE_INDEX not in source.files:
        if encoder_folders(source) and source.is_unknown(PIPELINE_INDEX):
            raise InputError(
                f"{source.name} is a pipeline, and its {PIPELINE_INDEX}, which decides the "
                "recipe, was never downloaded. Run once with the network, or give --recipe."
            )
        if encoder_folders(source):
            log.warning(
                "%s has no %s, so it gets the default recipe. Give --recipe to choose.",
                source.name,
                PIPELINE_INDEX,
            )
        return {}
    pipeline = str(source.json(PIPELINE_INDEX).get("_class_name"))
    names = [
        name
        for name in recipes_of(pipeline, by_default=True)
        if subfolder in (None, RECIPES[name].subfolder)
    ]
    if len(names) > 1:
        raise InputError(
            f"{source.name} is a {pipeline}, which has several text encoders. Choose one for "
            f"this cache: {' or '.join(f'--recipe {name}' for name in names)}."
        )
    if not names and (own := recipes_of(pipeline)):
        log.warning(
            "%s is a %s, and the default recipe is not what it computes. Give --recipe %s.",
            *(source.name, pipeline, " or ".join(own)),
        )
        return {}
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


def _name_unused_subfolder(
    settings: EmbedSettings, wanted: RecipeSettings, source: ModelSource, earlier: str | None
) -> None:
    """The encoder is at the root. A named recipe takes one on its own, and that is no mistake."""
    named = RECIPES[settings.recipe].subfolder if isinstance(settings.recipe, str) else None
    if wanted.subfolder is None or (settings.subfolder is None and named):
        return
    # Dropping the flag would change the recipe of a cache that was made with it.
    if settings.subfolder and wanted.subfolder not in (named, earlier, "text_encoder"):
        folders = [file.split("/")[0] for file in source.files if file.endswith("/config.json")]
        raise InputError(
            f"--subfolder {wanted.subfolder}: {source.name} has no {wanted.subfolder}/config.json. "
            f"Drop the flag to use the model at its root.{suggestion(wanted.subfolder, folders)}"
        )
    log.warning(
        "The subfolder %s is not used: %s has none, and the model is at its root.",
        wanted.subfolder,
        source.name,
    )


def _compare_with_named(
    name: str, source: ModelSource, config: dict[str, Any], index: dict[str, Any]
) -> None:
    recipe, pipeline = RECIPES[name], index.get("_class_name")
    own = recipes_of(pipeline)
    if pipeline and name not in own and (own or recipe.pipelines):
        log.warning(
            "%s is a %s, and the recipe %s was written for other pipelines.%s",
            source.name,
            pipeline,
            name,
            f" Its own is {' or '.join(own)}." if own else " Check that it computes the same.",
        )
    if recipe.model_types and config.get("model_type") not in recipe.model_types:
        log.warning(
            "The recipe %s was written for a %s model, and the encoder of %s is a %s model.",
            name,
            recipe.model_types[0],
            source.name,
            config.get("model_type"),
        )


def _name_other_encoders(
    settings: EmbedSettings, source: ModelSource, folder: str, index: dict[str, Any]
) -> None:
    parts = (name for name, one in index.items() if isinstance(one, list) and any(one))
    listed = (name for name in parts if name.startswith("text_encoder"))
    others = {*encoder_folders(source), *listed} - {folder}
    served = {
        RECIPES[name].subfolder for name in recipes_of(index.get("_class_name"), by_default=True)
    }
    # Whoever chose between a pipeline's recipes knows of the others.
    if left := sorted(others - served if settings.recipe or settings.subfolder else others):
        log.warning(
            "%s has more text encoders, and this cache holds only %s. Not used: %s. Each needs a "
            "cache of its own, with its --recipe, or with --subfolder and the flags that fit it.",
            source.name,
            folder,
            some(left),
        )
