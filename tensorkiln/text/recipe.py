"""A recipe: how a text becomes a tensor, as plain data."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log
from tensorkiln.text.settings import EmbedSettings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

DEFAULT_MAX_LENGTH = 4096


@dataclass(frozen=True)
class Recipe:
    template: str
    max_length: int
    truncate: str
    store_dtype: str
    system: str | None = None
    layer: int | None = None
    """An index into `hidden_states`, never negative. None for `last_hidden_state`."""

    def identity(self) -> dict[str, Any]:
        """Without the defaults, so that a field added later leaves stored caches fresh."""
        defaults = {field.name: field.default for field in fields(self)}
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}


def resolve(
    settings: EmbedSettings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> Recipe:
    """Settle what the settings leave to the model, so that equal recipes are spelled alike."""
    template = settings.template or ("chat" if tokenizer.chat_template else "none")
    if template == "chat" and not tokenizer.chat_template:
        raise InputError(f"{settings.model} has no chat template. Use --template none.")
    if settings.system is not None and template != "chat":
        raise InputError("--system needs a chat template. Drop it, or use --template chat.")
    if template == "chat" and "strftime_now" in str(tokenizer.chat_template):
        log.warning(
            "The chat template of %s can insert today's date, so tensors made on another day "
            "may differ. Fix the date in the template.",
            settings.model,
        )
    return Recipe(
        template=template,
        max_length=_max_length(settings, tokenizer, config),
        truncate=settings.truncate,
        store_dtype=settings.store_dtype,
        system=settings.system,
        layer=_layer(settings, config.num_hidden_layers + 1),
    )


def _max_length(
    settings: EmbedSettings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> int:
    wanted = settings.max_length or DEFAULT_MAX_LENGTH
    positions = getattr(config, "max_position_embeddings", None)
    if not positions or getattr(config, "rope_parameters", None):
        return wanted
    # A table of learned positions ends, and RoBERTa's tokenizer knows that two are reserved.
    most = int(min(positions, max(tokenizer.model_max_length, positions - 2)))
    if settings.max_length and wanted > most:
        raise InputError(f"{settings.model} has {most} positions. Lower --max-length to that.")
    return min(wanted, most)


def _layer(settings: EmbedSettings, states: int) -> int | None:
    if settings.layer is not None and not -states <= settings.layer < states:
        raise InputError(
            f"--layer {settings.layer}: {settings.model} has {states} hidden states. "
            f"Choose from {-states} to {states - 1}."
        )
    return None if settings.layer is None else settings.layer % states
