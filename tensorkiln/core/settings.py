"""The base of every settings class. One class gives a command's flags and its project keys."""

from typing import get_origin

from pydantic import BaseModel, ConfigDict, model_validator


class Settings(BaseModel):
    """A field's docstring is its help text. Paths in a project file are relative to that file."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _as_people_write_them(cls, given: object) -> object:
        """Take a key with dashes, as its flag has, and a lone text for a list."""
        if not isinstance(given, dict):
            return given
        tidy = {}
        for key, value in given.items():
            name = str(key).replace("-", "_")
            field = cls.model_fields.get(name)
            if field is None or name in tidy:
                name = key
            elif isinstance(value, str) and get_origin(field.annotation) is list:
                value = [value]
            if name in tidy:
                raise ValueError(f"{name} is given twice, once with dashes")
            tidy[name] = value
        return tidy
