"""Where and how an encoder runs. None of it changes what a cache holds."""

from typing import TypeVar

import dagster as dg
from pydantic import Field, ValidationError

from tensorkiln.core.errors import InputError
from tensorkiln.core.settings import invalid_fields
from tensorkiln.core.wording import listing
from tensorkiln.store.settings import CacheSettings
from tensorkiln.text.settings import EmbedSettings

AnySettings = TypeVar("AnySettings", bound=CacheSettings)


class EncoderResource(dg.ConfigurableResource[None]):
    """The device and the compute dtype of a cache's encoder."""

    device: str = Field("auto", description="auto, cpu or cuda.")
    compute_dtype: str = Field("auto", description="auto, bfloat16, float16 or float32.")

    @staticmethod
    def of(settings: CacheSettings) -> "EncoderResource":
        kind = PromptEncoder if isinstance(settings, EmbedSettings) else EncoderResource
        return kind(**settings.model_dump(mode="json", include=set(kind.model_fields)))

    def applied_to(self, settings: AnySettings) -> AnySettings:
        """A run's configuration may have changed any field, so the result is validated."""
        own = {name: getattr(self, name) for name in type(self).model_fields}
        try:
            return settings.model_validate(settings.model_dump(exclude_unset=True) | own)
        except ValidationError as error:
            problems = invalid_fields(error)
            raise InputError(listing("Check the encoder's configuration:", problems)) from error


class PromptEncoder(EncoderResource):
    """The device, the compute dtype and the back end of a prompt cache's encoder."""

    backend: str = Field("transformers", description="transformers or sglang.")
    tp_size: int = Field(1, description="With sglang: the GPUs for each copy of the model.")
    sglang_python: str | None = Field(None, description="With sglang: its interpreter.")
