"""The settings of a prompt cache."""

from typing import Literal

from pydantic import PositiveInt

from tensorkiln.prompts.settings import PromptSettings
from tensorkiln.store.settings import CacheSettings


class EmbedSettings(PromptSettings, CacheSettings):
    model: str
    """A hub name, a model folder, or a pipeline folder with tokenizer/ and text_encoder/."""
    template: Literal["chat", "none"] | None = None
    """Default: chat, where the tokenizer has a chat template."""
    system: str | None = None
    """A system message before each prompt."""
    max_length: PositiveInt | None = None
    """The most tokens of a prompt, template included. Default: 4096, if the model can."""
    truncate: Literal["tail", "prompt", "error"] = "tail"
    """What a longer prompt loses: its last tokens, or the end of its own text only."""
    layer: int | None = None
    """An index into hidden_states, which may be negative. Default: last_hidden_state."""
    token_budget: PositiveInt | None = None
    """The most tokens in a batch. Default: by device and free memory."""
    fast_path: Literal["auto", "tree", "prefix", "padded", "plain"] = "auto"
    """The fastest way of batching to try. One that fails its trial gives way to the next."""
