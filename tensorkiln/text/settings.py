"""The settings of a prompt cache."""

from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import PositiveInt, field_validator, model_validator

from tensorkiln.sources.prompts.settings import PromptSettings
from tensorkiln.store.settings import CacheSettings
from tensorkiln.text.recipes.named import RECIPES
from tensorkiln.text.recipes.settings import RecipeSettings


class EmbedSettings(RecipeSettings, PromptSettings, CacheSettings):
    compute_fields: ClassVar[set[str]] = CacheSettings.compute_fields | {
        *("token_budget", "fast_path", "backend", "tp_size", "sglang_python")
    }

    later_fields: ClassVar[set[str]] = {"conversations", "top_logprobs"}

    model: str
    """A hub name, a model folder, or a pipeline folder with tokenizer/ and text_encoder/."""
    recipe: str | RecipeSettings | None = None
    """A pipeline's recipe by name; other flags override its fields. Default: the model's own."""
    top_logprobs: PositiveInt | None = None
    """With conversations: store this many likeliest next tokens, with their log-probabilities."""
    token_budget: PositiveInt | None = None
    """The most tokens in a batch. Default: by device and free memory."""
    fast_path: Literal["auto", "packed", "padded", "plain", "tree", "prefix"] = "auto"
    """The fastest way of batching to try. tree and prefix are other names for packed."""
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

    def unused_flags(self) -> list[str]:
        unused = super().unused_flags()
        if self.backend == "sglang" and self.fast_path != "auto":
            unused.append("--fast-path is not used: SGLang makes its own batches.")
        elif self.fast_path == "plain" and self.token_budget and self.backend != "sglang":
            unused.append("--token-budget is not used: --fast-path plain makes no batches.")
        return unused

    @field_validator("recipe", mode="before")
    @classmethod
    def _known_recipe(cls, recipe: object) -> object:
        if isinstance(recipe, str) and recipe not in RECIPES:
            raise ValueError(f"There is no recipe {recipe!r}. Choose from {', '.join(RECIPES)}.")
        # Validated here, a wrong field is reported once, and not for each side of the union.
        return RecipeSettings.model_validate(recipe) if isinstance(recipe, dict) else recipe
