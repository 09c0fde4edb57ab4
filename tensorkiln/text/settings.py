"""The settings of a prompt cache."""

from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from tensorkiln.prompts.settings import PromptSettings
from tensorkiln.store.settings import CacheSettings
from tensorkiln.text.named_recipes import RECIPES
from tensorkiln.text.recipe_settings import RecipeSettings


class EmbedSettings(RecipeSettings, PromptSettings, CacheSettings):
    compute_fields: ClassVar[set[str]] = CacheSettings.compute_fields | {
        *("token_budget", "fast_path", "backend", "tp_size", "sglang_python")
    }

    model: str
    """A hub name, a model folder, or a pipeline folder with tokenizer/ and text_encoder/."""
    recipe: str | RecipeSettings | None = None
    """A pipeline's recipe by name; other flags override its fields. Default: the model's own."""
    token_budget: PositiveInt | None = None
    """The most tokens in a batch. Default: by device and free memory."""
    fast_path: Literal["auto", "tree", "prefix", "padded", "plain"] = "auto"
    """The fastest way of batching to try. One that fails its trial gives way to the next."""
    backend: Literal["transformers", "sglang"] = "transformers"
    """The engine that runs the model."""
    tp_size: PositiveInt = 1
    """With sglang: the GPUs that each copy of the model is split over."""
    sglang_python: Path | None = None
    """With sglang: the interpreter that has it. Default: this one."""

    @model_validator(mode="after")
    def _engine_is_chosen(self) -> Self:
        if self.backend != "sglang" and (self.tp_size > 1 or self.sglang_python):
            raise ValueError("--tp-size and --sglang-python need --backend sglang.")
        return self

    @field_validator("recipe", mode="before")
    @classmethod
    def _known_recipe(cls, recipe: object) -> object:
        if isinstance(recipe, str) and recipe not in RECIPES:
            raise ValueError(f"There is no recipe {recipe!r}. Choose from {', '.join(RECIPES)}.")
        # Validated here, a wrong field is reported once, and not for each side of the union.
        return RecipeSettings.model_validate(recipe) if isinstance(recipe, dict) else recipe
