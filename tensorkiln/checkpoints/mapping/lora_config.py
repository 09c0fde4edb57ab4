"""The settings of a LoRA, which its tensors do not tell."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from tensorkiln.checkpoints.runs.places import surroundings
from tensorkiln.checkpoints.sources import SourceFiles
from tensorkiln.core.errors import InputError
from tensorkiln.core.settings import invalid_fields
from tensorkiln.core.wording import listing, some

# peft's own file, where peft and where older versions of verl put it; then verl's summary.
FILES = ("adapter_config.json", "lora_adapter/adapter_config.json", "lora_train_meta.json")
PEFT = "base_model.model."
FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<kind>[ABab]|embedding_[AB]|magnitude_vector)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.weight)?"
)
# With these, the layer is more than its weight plus the product of two factors.
_NOT_MERGED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("monteclora_config", "target_parameters", "trainable_token_indices", "use_bdlora"),
    *("use_qalora", "velora_config"),
)
_FACTORS_ONLY = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class LoraConfig(BaseModel, strict=True, allow_inf_nan=False):
    """Strict, since peft would read "false" as true, and fail on "16"."""

    path: Path
    written: dict[str, Any]
    peft_type: Literal["LORA"] = "LORA"
    r: PositiveInt
    lora_alpha: PositiveFloat
    use_rslora: bool = False
    use_dora: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], PositiveFloat] | None = None
    modules_to_save: list[str] | None = None
    init_lora_weights: bool | str = True
    base_model_name_or_path: str | None = None

    @property
    def base_folder(self) -> Path | None:
        name = self.base_model_name_or_path
        return Path(name) if name and Path(name).is_dir() else None

    @property
    def changes_its_base(self) -> bool:
        """PiSSA and its kin move a part of each weight into the factors before training."""
        return self.init_lora_weights not in _FACTORS_ONLY

    def rank_of(self, module: str) -> int:
        return int(_for_module(self.rank_pattern, module) or self.r)

    def scale_of(self, module: str) -> float:
        alpha = _for_module(self.alpha_pattern, module) or self.lora_alpha
        return float(alpha / self.rank_of(module) ** (0.5 if self.use_rslora else 1))


def _for_module(patterns: dict[re.Pattern[str], Any] | None, module: str) -> Any:
    """As in peft, the first pattern that matches the end of the name counts."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern.pattern})", module):
            return value
    return None


def read_lora_config(folder: Path, names: Iterable[str], sources: SourceFiles) -> LoraConfig | None:
    """None for a model that has no LoRA."""
    if not any(map(FACTOR.fullmatch, names)):
        return None
    path = sources.first(place / name for place in surroundings(folder) for name in FILES)
    if path is None:
        raise InputError(
            f"{folder} has a LoRA adapter, and its alpha is not in the tensors. Put the run's "
            f"{FILES[0]} into that folder or the one above it. peft writes it with "
            'model.peft_config["default"].save_pretrained(FOLDER).'
        )
    written = sources.read_mapping(path)
    try:
        config = LoraConfig.model_validate(written | {"path": path, "written": written})
    except ValidationError as error:
        raise InputError(listing(f"{path} needs correcting:", invalid_fields(error))) from error
    if variants := [key for key in _NOT_MERGED if written.get(key)]:
        raise InputError(
            f"{path} sets {some(variants)}, which is not merged here. Load the adapter in peft, "
            "and call merge_and_unload() and save_pretrained()."
        )
    return config
