"""The base of every settings class. One class gives a command's flags and its project keys."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """A field's docstring is its help text. Paths in a project file are relative to that file."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)
