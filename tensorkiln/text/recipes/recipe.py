"""A recipe: how a text becomes a tensor, as plain data."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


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
    chat_template: str | None = None
    """Its text, where that is not the tokenizer's own."""
    tool_template: str | None = None
    """The text of the template for conversations with tools, where the model has one."""
    content_parts: bool = False
    """Whether the chat template wants a message's content as a list of parts."""
    lower_case: bool = False
    pooling: list[dict[str, Any]] | None = None
    """The steps of a sentence-transformers folder, in place of the model's own pooled output."""
    text_embeds: bool = False
    """Until it is stored, that vector travels beside the state of each token."""
    conversations: bool = False
    """Whether a row's text is the JSON of a conversation."""
    top_logprobs: int = 0

    @property
    def uses_pooler(self) -> bool:
        return self.output == "pooled" and not self.pooling

    def identity(self) -> dict[str, Any]:
        """Without the defaults, so that a field added later leaves stored caches fresh."""
        defaults = {field.name: field.default for field in fields(self)}
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}

    def stored_length(self, tokens: int) -> int:
        return 1 if self.output == "pooled" else max(0, tokens - self.drop_tokens)

    def width(self, config: PreTrainedConfig) -> int:
        last = getattr(config, "word_embed_proj_dim", config.hidden_size)
        if self.pooling:
            dense = [step["shape"][0] for step in self.pooling if step["kind"] == "dense"]
            return int(dense[-1] if dense else last * len(self.pooling[0]["modes"]))
        top = config.num_hidden_layers
        return sum(last if layer == top else config.hidden_size for layer in self.layer or [top])
