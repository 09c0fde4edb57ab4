"""The settings and models that conversations cannot go with."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorkiln.core.errors import InputError
from tensorkiln.text.model_folder.chat_templates import OtherTemplates, other_template, own_template
from tensorkiln.text.recipes.settings import RecipeSettings
from tensorkiln.text.settings import EmbedSettings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_ALLOWED: dict[str, list[object]] = {
    "template": ["chat"],
    "clean": ["none"],
    "truncate": ["tail", "error"],
    "padding": ["none"],
    "output": ["hidden"],
    "text_embeds": [False],
    "drop_tokens": [0],
}


def require_fit_for_chats(
    asked: RecipeSettings,
    settings: EmbedSettings,
    tokenizer: PreTrainedTokenizerBase,
    templates: OtherTemplates,
    config: PreTrainedConfig,
) -> None:
    name = settings.model
    if not settings.conversations:
        if settings.top_logprobs:
            raise InputError(
                "--top-logprobs needs conversations, and these rows are prompts. Drop it, or pass "
                "--conversations to read each prompt as a user's turn."
            )
        return
    unfit = [
        f"--{field.replace('_', '-')} {value}"
        for field, allowed in _ALLOWED.items()
        if (value := getattr(asked, field)) not in (None, *allowed)
    ]
    unfit += [
        f"--template-arguments.{argument}"
        for argument in (
            "add_generation_prompt",
            "continue_final_message",
            "tools",
            "chat_template",
        )
        if (asked.template_arguments or {}).get(argument)
    ]
    if unfit:
        raise InputError(
            f"Conversations cannot go with {' or '.join(unfit)}: each is stored as its chat "
            "template renders it, with a state for every token. Drop that from the flags or the "
            "recipe."
        )
    if not (own_template(tokenizer) or other_template(templates, tokenizer)):
        raise InputError(
            f"{name} has no chat template to render conversations with. Use a chat model, or save "
            "a template as chat_template.jinja beside the tokenizer."
        )
    if not getattr(tokenizer, "is_fast", False):
        raise InputError(
            f"The tokenizer of {name} cannot tell where its tokens lie in a text, so the "
            "assistant's cannot be known. Save it as a tokenizer.json."
        )
    if settings.top_logprobs:
        _require_head(name, config, settings.top_logprobs)


def _require_head(name: str, config: PreTrainedConfig, count: int) -> None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

    # BERT and its kin have a causal class too.
    masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", 0)
    if masked or config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{name} is no causal language model. Drop --top-logprobs.")
    if count > config.vocab_size:
        raise InputError(f"{name} has {config.vocab_size:,} tokens. Lower --top-logprobs to that.")
