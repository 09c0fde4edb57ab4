"""A recipe: how a text becomes a tensor, as plain data."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

from tensorkiln.core.errors import InputError
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.progress import log
from tensorkiln.text.named_recipes import RECIPES, recipe_of_pipeline
from tensorkiln.text.recipe_settings import RecipeSettings
from tensorkiln.text.settings import EmbedSettings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

DEFAULT_MAX_LENGTH = 4096
DEFAULT_TEMPLATE_ARGUMENTS = {"add_generation_prompt": True, "enable_thinking": True}
_RESERVING_TWO_POSITIONS = {
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "xmod"),
    *("data2vec-text", "ibert", "longformer", "luke", "mpnet"),
}


@dataclass(frozen=True)
class Recipe:
    """`RecipeSettings` with nothing left open."""

    template: str
    max_length: int
    truncate: str
    store_dtype: str
    template_arguments: dict[str, Any] | None = None
    """Only those that differ from the default."""
    system: str | None = None
    clean: str = "none"
    special_tokens: str = "add"
    padding: str = "none"
    layer: list[int] | None = None
    """Indices into `hidden_states`, never negative. None for `last_hidden_state`."""
    output: str = "hidden"
    drop_tokens: int = 0
    subfolder: str = "text_encoder"

    def identity(self) -> dict[str, Any]:
        """Without the defaults, so that a field added later leaves stored caches fresh."""
        defaults = {field.name: field.default for field in fields(self)}
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}

    def stored_length(self, tokens: int) -> int:
        return 1 if self.output == "pooled" else max(0, tokens - self.drop_tokens)

    def width(self, config: PreTrainedConfig) -> int:
        last = getattr(config, "word_embed_proj_dim", config.hidden_size)
        top = config.num_hidden_layers
        return sum(last if layer == top else config.hidden_size for layer in self.layer or [top])


def requested(settings: EmbedSettings, source: ModelSource) -> RecipeSettings:
    """The flags, over the recipe that is given or that the model's pipeline calls for."""
    if settings.recipe is None:
        base = recipe_of_pipeline(source, settings.subfolder)
    elif isinstance(settings.recipe, str):
        base = RECIPES[settings.recipe].fields
    else:
        base = settings.recipe.model_dump(exclude_none=True)
    flags = settings.model_dump(include=set(RecipeSettings.model_fields), exclude_none=True)
    if "template_arguments" in base and flags.get("template", "chat") != "chat":
        base = base | {"template_arguments": None}
    return RecipeSettings(**base | flags)


def resolve(
    asked: RecipeSettings,
    settings: EmbedSettings,
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
) -> Recipe:
    """Settle what the settings leave to the model, so that equal recipes are spelled alike."""
    arguments = (asked.template_arguments or {}).items() - DEFAULT_TEMPLATE_ARGUMENTS.items()
    settled: dict[str, Any] = {
        "template": _template(asked, settings.model, tokenizer),
        "template_arguments": dict(sorted(arguments)) or None,
        "max_length": _max_length(asked, settings.model, config),
        "truncate": asked.truncate or "tail",
        "store_dtype": settings.store_dtype,
        "layer": _layers(asked, settings.model, config.num_hidden_layers + 1),
    }
    recipe = Recipe(**asked.model_dump(exclude_none=True) | settled)
    if recipe.output == "pooled" and (recipe.layer or recipe.drop_tokens):
        raise InputError("--output pooled is one vector a prompt. Drop --layer and --drop-tokens.")
    if recipe.drop_tokens >= recipe.max_length:
        raise InputError(
            f"--drop-tokens {recipe.drop_tokens} leaves nothing of {recipe.max_length} tokens. "
            "Raise --max-length, which counts the dropped ones too."
        )
    if recipe.padding != "none" and tokenizer.pad_token_id is None:
        raise InputError(f"The tokenizer of {settings.model} has no pad token. Use --padding none.")
    return recipe


def _template(asked: RecipeSettings, model: str, tokenizer: PreTrainedTokenizerBase) -> str:
    template = asked.template or ("chat" if tokenizer.chat_template else "none")
    if template == "chat" and not tokenizer.chat_template:
        raise InputError(f"{model} has no chat template. Use --template none.")
    for flag, value in (("system", asked.system), ("template-arguments", asked.template_arguments)):
        if value is not None and template != "chat":
            raise InputError(f"--{flag} needs a chat template. Drop it, or use --template chat.")
    if template == "chat" and "strftime_now" in str(tokenizer.chat_template):
        log.warning(
            "The chat template of %s can insert today's date, so tensors made on another day "
            "may differ. Fix the date in the template.",
            model,
        )
    return template


def _max_length(asked: RecipeSettings, model: str, config: PreTrainedConfig) -> int:
    """A table of learned positions ends."""
    wanted = asked.max_length or DEFAULT_MAX_LENGTH
    positions = getattr(config, "max_position_embeddings", None) or 0
    if positions <= 0 or getattr(config, "rope_parameters", None):
        return wanted
    most: int = positions - 2 * (config.model_type in _RESERVING_TWO_POSITIONS)
    if asked.max_length and wanted > most:
        raise InputError(f"{model} has {most} positions. Lower --max-length to that.")
    return min(wanted, most)


def _layers(asked: RecipeSettings, model: str, states: int) -> list[int] | None:
    for layer in asked.layer or ():
        if not -states <= layer < states:
            raise InputError(
                f"--layer {layer}: {model} has {states} hidden states. "
                f"Choose from {-states} to {states - 1}."
            )
    return [layer % states for layer in asked.layer or ()] or None
