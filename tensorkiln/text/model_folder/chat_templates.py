"""Finding a model's chat template, and learning how it wants its messages."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tensorkiln.core.errors import InputError
from tensorkiln.core.hub import TEMPLATES_FOLDER, ModelSource
from tensorkiln.core.progress import log
from tensorkiln.core.wording import some

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from tensorkiln.text.recipes.recipe import Recipe

_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
_TAG = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_STRING = re.compile(r"""(["'])(?:\\.|(?!\1)[^\\])*\1""", re.DOTALL)
_PROMPT, _SYSTEM = "qzprompt", "qzsystem"
# `apply_chat_template` acts on these itself. Its other options do nothing to a text.
_OPTIONS = ("add_generation_prompt", "continue_final_message", "chat_template")


class OtherTemplates(NamedTuple):
    """Those outside chat_template.jinja and tokenizer_config.json."""

    default: str | None
    """It takes the place of the tokenizer's."""
    processors: str | None
    """A processor's, for a tokenizer that has none."""
    named: list[str]
    for_tools: str | None


def find_other_templates(source: ModelSource, folder: str) -> OtherTemplates:
    """`folder` is the tokenizer's, with its slash."""
    named = [file for file in source.files if file.startswith(f"{folder}{TEMPLATES_FOLDER}/")]
    default = f"{folder}{TEMPLATES_FOLDER}/default.jinja"
    for_tools = f"{folder}{TEMPLATES_FOLDER}/tool_use.jinja"
    files = [folder + name for name in _PROCESSOR_FILES if folder + name in source.files]
    texts = [_by_name(source.json(file).get("chat_template")) for file in files]
    return OtherTemplates(
        source.text(default) if default in named else None,
        next(filter(None, texts), None),
        [file for file in named if file != default and file.endswith(".jinja")],
        source.text(for_tools) if for_tools in named else None,
    )


def other_template(others: OtherTemplates, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """The template to use, where that is not the tokenizer's own."""
    return others.default or (None if own_template(tokenizer) else others.processors)


def own_template(tokenizer: PreTrainedTokenizerBase) -> str | None:
    return _by_name(tokenizer.chat_template)


def tool_template(others: OtherTemplates, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """The one that transformers takes for a conversation with tools."""
    return others.for_tools or _by_name(tokenizer.chat_template, "tool_use")


def _by_name(templates: Any, name: str = "default") -> str | None:
    """Several are stored by name, as a mapping or as a list of pairs."""
    if isinstance(templates, list):
        templates = {one.get("name"): one.get("template") for one in templates if type(one) is dict}
    text = (templates if isinstance(templates, dict) else {"default": templates}).get(name)
    return text if isinstance(text, str) else None


def default_arguments(conversations: bool) -> dict[str, Any]:
    if conversations:
        return {"add_generation_prompt": False}
    return {"add_generation_prompt": True, "enable_thinking": True}


def template_arguments(recipe: Recipe) -> dict[str, Any]:
    """For `apply_chat_template`."""
    other = {"chat_template": recipe.chat_template} if recipe.chat_template else {}
    return default_arguments(recipe.conversations) | (recipe.template_arguments or {}) | other


def render_chats(tokenizer: PreTrainedTokenizerBase, recipe: Recipe, texts: list[str]) -> list[str]:
    from jinja2 import TemplateError

    def message(role: str, text: str) -> dict[str, Any]:
        parts = [{"type": "text", "text": text}]
        return {"role": role, "content": parts if recipe.content_parts else text}

    opening = [] if recipe.system is None else [message("system", recipe.system)]
    chats = [[*opening, message("user", text)] for text in texts]
    try:
        rendered = tokenizer.apply_chat_template(
            chats, tokenize=False, **template_arguments(recipe)
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(
            f"The tokenizer's chat template failed: {error}. Drop --system if it has no such "
            "role, check --template-arguments, or use --template none."
        ) from error
    return cast("list[str]", rendered)


def fitted_to_template(recipe: Recipe, tokenizer: PreTrainedTokenizerBase, model: str) -> Recipe:
    """With messages in the form that the template reads. Whatever it ignores is named."""
    probe = replace(recipe, system=None if recipe.system is None else _SYSTEM)
    [rendered] = render_chats(tokenizer, probe, [_PROMPT])
    if _PROMPT not in rendered.lower():
        # A template for pictures and text passes over content that is not a list of parts.
        recipe, probe = (replace(one, content_parts=True) for one in (recipe, probe))
        [rendered] = render_chats(tokenizer, probe, [_PROMPT])
    if _PROMPT not in rendered.lower():
        raise InputError(
            f"The chat template of {model} leaves the prompt out, so every prompt would get the "
            "same tensor. Use --template none, or a text with {} for the prompt."
        )
    if recipe.system is not None and _SYSTEM not in rendered.lower():
        log.warning("--system is not used: the chat template of %s leaves it out.", model)
    text = recipe.chat_template or own_template(tokenizer) or ""
    code = _STRING.sub("", " ".join(_TAG.findall(text)))
    read = {*re.findall(r"\w+", code), *_OPTIONS}
    if unread := [name for name in recipe.template_arguments or () if name not in read]:
        log.warning(
            "--template-arguments %s: not used. The chat template of %s has no such variable.",
            some(unread),
            model,
        )
    if "strftime_now" in text:
        log.warning(
            "The chat template of %s can insert today's date, so tensors made on another day "
            "may differ. Fix the date in the template.",
            model,
        )
    return recipe
