"""What a conversion can be asked for."""

from pathlib import Path
from typing import Literal

from pydantic import ByteSize, Field, NonNegativeInt, TypeAdapter, ValidationError, field_validator

from tensorkiln.core.settings import Dtype, Settings


class ExportSettings(Settings):
    """What the command and a project's entry share."""

    ckpt_path: Path
    """The training run's folder, or one checkpoint in it."""
    out_dir: Path
    """The folder to publish."""
    # Text, because a `bool` would be a flag that takes no value.
    ckpt_use_ema: str | None = None
    """true or false. By default, only an EMA that is in the optimizer's state is taken."""
    tokenizer_path: Path | None = None
    """A tokenizer.json or its folder. By default, that of --hf-config, or else the run's."""
    dtype: Dtype | None = None
    """The dtype of the weights. By default, the config's, or else that of the saved weights."""
    max_shard_size: str = "5GB"
    """Past this size, the weights are cut into shards."""
    hf_config: Path | None = None
    """The model's folder, with config.json. By default, the config that the run holds."""
    lora: Literal["merge", "keep"] | None = None
    """Merge a LoRA into the weights, as by default, or keep it as a peft adapter."""
    verify: Literal["full", "load"] = "full"
    """`load` skips the checks that run the model."""

    @field_validator("ckpt_use_ema", mode="before")
    @classmethod
    def _true_or_false(cls, value: object) -> str | None:
        try:
            return None if value is None else str(TypeAdapter(bool).validate_python(value)).lower()
        except ValidationError:
            raise ValueError(f"{value!r} is neither true nor false.") from None

    @field_validator("max_shard_size", mode="before")
    @classmethod
    def _a_size(cls, value: object) -> str:
        try:
            if TypeAdapter(ByteSize).validate_python(str(value)) > 0:
                return str(value)
        except ValidationError:
            pass
        raise ValueError(f"{value!r} is not a size such as 500MB or 2GiB.")

    @property
    def use_ema(self) -> bool | None:
        return None if self.ckpt_use_ema is None else self.ckpt_use_ema == "true"

    @property
    def max_shard_bytes(self) -> int:
        return int(TypeAdapter(ByteSize).validate_python(self.max_shard_size))


class ConvertSettings(ExportSettings):
    ckpt_epoch: int | None = Field(None, ge=0)
    """The epoch or step in a checkpoint's name. By default, the newest checkpoint."""


class SeriesSettings(ExportSettings):
    """A project's entry. Each checkpoint gets a folder of its own in `out_dir`."""

    epochs: Literal["all", "latest"] | list[NonNegativeInt] = "all"
    """Which to convert. These are the epochs or steps in the checkpoints' names."""
