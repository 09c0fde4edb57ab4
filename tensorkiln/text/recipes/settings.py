"""The fields of a recipe, as flags or as a project file's own recipe."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt, field_validator

from tensorkiln.core.settings import Settings

PLACEHOLDER = "{}"
_BOOLEANS = {"true": True, "false": False}


class RecipeSettings(Settings):
    """None leaves a field to the named recipe, and then to the model."""

    template: str | None = None
    """chat, none, or a text with {} for the prompt. Default: chat, if the tokenizer has one."""
    template_arguments: dict[str, bool | int | str] | None = None
    """Variables for the chat template, each as --template-arguments.NAME VALUE."""
    system: str | None = None
    """A system message before each prompt."""
    clean: Literal["none", "wan"] | None = None
    """wan fixes broken Unicode and HTML entities, and collapses white space. Default: none."""
    special_tokens: Literal["add", "none"] | None = None
    """Whether the tokenizer adds its own, such as BOS, around the template. Default: add."""
    max_length: PositiveInt | None = None
    """The most tokens of a prompt, template included. Default: 4096, if the model can."""
    truncate: Literal["tail", "prompt", "error"] | None = None
    """A longer prompt loses its last tokens (tail, the default) or the end of its own text
    (prompt), or is refused (error)."""
    padding: Literal["none", "masked", "unmasked"] | None = None
    """Pad to max-length and store the pads' states too. Unmasked pads change the real tokens."""
    layer: list[int] | None = None
    """Indices into hidden_states, negative too, side by side. Default: last_hidden_state."""
    output: Literal["hidden", "pooled"] | None = None
    """A state for each token (default), or the model's pooled output."""
    text_embeds: bool | None = None
    """Also store a CLIP encoder's projected vector, as the tensor text_embeds."""
    drop_tokens: NonNegativeInt | None = None
    """Leave out the states of this many first tokens."""
    subfolder: str | None = None
    """The encoder of a pipeline, such as text_encoder_2. Default: text_encoder."""

    @field_validator("template")
    @classmethod
    def _has_a_place_for_the_prompt(cls, template: str | None) -> str | None:
        if template not in (None, "chat", "none") and str(template).count(PLACEHOLDER) != 1:
            raise ValueError("Give chat, none, or a text with one {} where the prompt goes.")
        return template

    @field_validator("template_arguments")
    @classmethod
    def _switches_are_booleans(cls, arguments: dict[str, Any] | None) -> dict[str, Any] | None:
        """A flag's value is a string, and to a template the string "false" is true."""
        return arguments and {
            name: _BOOLEANS.get(str(value).lower(), value) for name, value in arguments.items()
        }
