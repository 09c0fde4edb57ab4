"""Where and how an encoder runs. None of it changes what a cache holds."""

from typing import Self, TypeVar

import dagster as dg
from pydantic import Field

from tensorkiln.store.settings import CacheSettings

AnySettings = TypeVar("AnySettings", bound=CacheSettings)


class Encoder(dg.ConfigurableResource[None]):
    """The device and the compute dtype of a cache's encoder."""

    device: str = Field("auto", description="auto, cpu or cuda.")
    compute_dtype: str = Field("auto", description="auto, bfloat16, float16 or float32.")

    @classmethod
    def of(cls, settings: CacheSettings) -> Self:
        return cls(**settings.model_dump(include=set(cls.model_fields)))

    def applied_to(self, settings: AnySettings) -> AnySettings:
        own = {name: getattr(self, name) for name in type(self).model_fields}
        return settings.model_copy(update=own)
