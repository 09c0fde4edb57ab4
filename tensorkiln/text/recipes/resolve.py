"""Settling what the settings leave to the model, so that equal recipes are spelled alike."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log
from tensorkiln.core.wording import some
from tensorkiln.text.chats.fit import require_fit_for_chats
from tensorkiln.text.model_folder import chat_templates
from tensorkiln.text.model_folder.chat_templates import OtherTemplates
from tensorkiln.text.model_folder.positions import position_limit
from tensorkiln.text.model_folder.sentence_modules import SentenceModules
from tensorkiln.text.recipes.recipe import Recipe
from tensorkiln.text.recipes.settings import PLACEHOLDER, RecipeSettings
from tensorkiln.text.settings import EmbedSettings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

DEFAULT_MAX_LENGTH = 4096
_NO_LIMIT = 10**9  # a tokenizer without one has a huge number in its place


@dataclass(frozen=True)
class OpenModel:
    """All that a recipe is settled against."""

    tokenizer: PreTrainedTokenizerBase
    config: PreTrainedConfig
    templates: OtherTemplates
    sentences: SentenceModules | None
    """Only where the output is pooled."""
    earlier_max_length: int | None
    """Of the cache, if it was made with this model."""


def resolve(asked: RecipeSettings, settings: EmbedSettings, model: OpenModel) -> Recipe:
    name, config = settings.model, model.config
    if not all(getattr(config, size, None) for size in ("hidden_size", "num_hidden_layers")):
        raise InputError(
            f"{name} is a {config.model_type} model, whose config.json gives no width and depth "
            "of a text encoder. Give the folder of its text encoder."
        )
    require_fit_for_chats(asked, settings, model.tokenizer, model.templates, config)
    given = (asked.template_arguments or {}).items()
    usual = chat_templates.default_arguments(bool(settings.conversations))
    settled: dict[str, Any] = {
        **_template(asked, name, model),
        "template_arguments": dict(sorted(given - usual.items())) or None,
        "max_length": _max_length(asked, name, model),
        "truncate": asked.truncate or "tail",
        "store_dtype": settings.store_dtype,
        "layer": _layers(asked, name, config.num_hidden_layers + 1),
    }
    if settings.conversations:
        settled |= {
            "conversations": True,
            "tool_template": chat_templates.tool_template(model.templates, model.tokenizer),
            "top_logprobs": settings.top_logprobs or 0,
            "special_tokens": asked.special_tokens or "none",  # as apply_chat_template has it
        }
    if model.sentences:
        settled |= {"pooling": model.sentences.steps, "lower_case": model.sentences.lower_case}
    recipe = Recipe(**asked.model_dump(exclude_none=True) | settled)
    if recipe.output == "pooled" and (recipe.layer or recipe.drop_tokens):
        raise InputError("--output pooled is one vector a prompt. Drop --layer and --drop-tokens.")
    if recipe.text_embeds and (config.model_type != "clip_text_model" or recipe.output == "pooled"):
        raise InputError("--text-embeds needs a CLIP text encoder, and --output hidden.")
    if recipe.text_embeds and recipe.drop_tokens:
        raise InputError("--text-embeds keeps every token. Drop --drop-tokens.")
    if recipe.drop_tokens >= recipe.max_length:
        raise InputError(
            f"--drop-tokens {recipe.drop_tokens} leaves nothing of {recipe.max_length} tokens. "
            "Raise --max-length, which counts the dropped ones too."
        )
    if recipe.padding != "none" and model.tokenizer.pad_token_id is None:
        raise InputError(f"The tokenizer of {name} has no pad token. Use --padding none.")
    if recipe.padding != "none" and recipe.pooling:
        raise InputError(f"{name} pools the prompt's own tokens alone. Use --padding none.")
    if recipe.template == "chat":
        return chat_templates.fitted_to_template(recipe, model.tokenizer, name)
    return recipe


def _template(asked: RecipeSettings, name: str, model: OpenModel) -> dict[str, Any]:
    own, others = chat_templates.own_template(model.tokenizer), model.templates
    other = chat_templates.other_template(others, model.tokenizer)
    if model.sentences:
        template = _sentence_template(asked, name, model.sentences)
    else:
        any_chat = other or model.tokenizer.chat_template or others.named
        template = asked.template or ("chat" if any_chat else "none")
    if template == "chat" and not (own or other):
        named = others.named or model.tokenizer.chat_template
        how = "only named chat templates" if named else "no chat template"
        remedy = ", or save the one you want as chat_template.jinja" if named else ""
        raise InputError(f"{name} has {how}. Use --template none{remedy}.")
    for flag, value in (("system", asked.system), ("template-arguments", asked.template_arguments)):
        if value is not None and template != "chat":
            raise InputError(f"--{flag} needs a chat template. Drop it, or use --template chat.")
    if template == "chat" and others.processors not in (None, other or own):
        log.warning("The processor of %s has another chat template, which is not used.", name)
    return {"template": template, "chat_template": other if template == "chat" else None}


def _sentence_template(asked: RecipeSettings, name: str, sentences: SentenceModules) -> str:
    if asked.template is None and (sentences.chats or PLACEHOLDER in sentences.prompt):
        raise InputError(
            f"sentence-transformers puts the texts of {name} into a template that tensorkiln "
            "cannot take over. Give --template, as a text with {} for the prompt."
        )
    template = asked.template or (sentences.prompt + PLACEHOLDER if sentences.prompt else "none")
    if template != "none" and not sentences.pools_prompt:
        raise InputError(
            f"The pooling of {name} leaves its instruction out (include_prompt is false), which "
            "tensorkiln does not do. Use --template none, or --output hidden."
        )
    if asked.template is None and sentences.other_prompts:
        log.warning(
            "%s has instructions for particular tasks, which are not used: %s. To use one, give "
            "it as --template, followed by {}.",
            name,
            some(sentences.other_prompts, 3),
        )
    return template


def _max_length(asked: RecipeSettings, name: str, model: OpenModel) -> int:
    most, default = position_limit(model.config), DEFAULT_MAX_LENGTH
    if model.sentences:
        positions = getattr(model.config, "max_position_embeddings", None) or -1
        stated = min(model.tokenizer.model_max_length, positions if positions > 0 else _NO_LIMIT)
        default = model.sentences.max_length or (stated if stated < _NO_LIMIT else default)
    wanted, earlier = asked.max_length or default, model.earlier_max_length
    if most is None or wanted <= most:
        return wanted
    # A cache from before this limit was known stays fresh. A prompt past it is refused later.
    if earlier and most < earlier and asked.max_length in (None, earlier):
        return earlier
    if asked.max_length:
        raise InputError(f"{name} has {most} positions. Lower --max-length to that.")
    return most


def _layers(asked: RecipeSettings, name: str, states: int) -> list[int] | None:
    for layer in asked.layer or ():
        if not -states <= layer < states:
            raise InputError(
                f"--layer {layer}: {name} has {states} hidden states. "
                f"Choose from {-states} to {states - 1}."
            )
    return [layer % states for layer in asked.layer or ()] or None
