"""The settings of an HRM-Text run, with the trainer's defaults filled in."""

import math
from pathlib import Path
from typing import Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from tensorkiln.checkpoints.sources import SourceFiles
from tensorkiln.core.errors import InputError
from tensorkiln.core.settings import invalid_fields
from tensorkiln.core.wording import listing

EPOCH_PREFIX = "fsdp2_epoch_"
CONFIG, METADATA = "all_config.yaml", "train_metadata.yaml"
_HARMLESS = {"bp_warmup_ratio", "bp_min_steps", "max_bp_steps"}


class TokenizerInfo(BaseModel):
    tokenizer_path: str | None = None
    boq: str
    eoq: str
    eoa: str
    condition_mapping: dict[str, str] = {}


class RunSettings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: str
    head: str = "lm_head@LMHead"
    vocab_size: PositiveInt
    max_seq_len: int = Field(ge=2)
    hidden_size: PositiveInt
    num_heads: PositiveInt
    n_layers: PositiveInt
    half_layers: bool = False
    expansion: PositiveFloat = 4
    H_cycles: PositiveInt
    L_cycles: PositiveInt
    H_override: dict[str, Any] | None = None
    attn_type: Literal["prefixlm", "causal"] = "prefixlm"
    norm_type: str = "pre"
    norm_eps: PositiveFloat = 1e-6
    pos_emb_type: str = "rope"
    rope_theta: PositiveFloat | None = 10000.0
    init_type: Literal["fixed_normal", "lecun_normal", "megatron"] = "fixed_normal"
    init_std: PositiveFloat | None = None
    bp_max_steps: NonNegativeInt = Field(
        5, validation_alias=AliasChoices("bp_max_steps", "max_bp_steps")
    )
    tokenizer_info: TokenizerInfo
    ema: float | None = None
    fwd_bwd_dtype: str = "bfloat16"

    @property
    def layers_per_stack(self) -> int:
        return self.n_layers // 2 if self.half_layers else self.n_layers

    @property
    def intermediate_size(self) -> int:
        return math.ceil(round(self.expansion * self.hidden_size * 2 / 3) / 256) * 256

    @property
    def embedding_std(self) -> float:
        if self.init_type != "lecun_normal" and self.init_std is not None:
            return self.init_std
        return 0.02 if self.init_type == "fixed_normal" else 1 / math.sqrt(self.hidden_size)


def read_run_settings(run: Path, sources: SourceFiles) -> RunSettings:
    for name in (CONFIG, METADATA):
        if not (run / name).is_file():
            raise InputError(f"{run / name} is missing. Copy it from the training run.")
    config, metadata = sources.read_mapping(run / CONFIG), sources.read_mapping(run / METADATA)
    arch, data = config.get("arch"), config.get("data") or {}
    if not isinstance(arch, dict) or not isinstance(data, dict):
        raise InputError(f"{run / CONFIG}: `arch` and `data` should each hold keys and values.")

    # A fork's new setting could change the model in a way that our reference shares.
    problems = [
        f"arch.{key}: unknown. If the forward pass does not depend on it, remove it."
        for key in arch
        if key not in RunSettings.model_fields and key not in _HARMLESS
    ]
    trainer = {key: config[key] for key in ("ema", "fwd_bwd_dtype") if key in config}
    if not str(arch.get("name", "")).endswith("@HierarchicalReasoningModel"):
        problems = [f"name: hrm_text cannot express {arch.get('name')!r}"]
    else:
        try:
            settings = RunSettings.model_validate(arch | metadata | data | trainer)
            problems += _inexpressible(settings) or _differences_of_h(settings)
        except ValidationError as error:
            problems += invalid_fields(error)
    if problems:
        headline = f"{run}: the settings in {CONFIG} and {METADATA} cannot be converted:"
        raise InputError(listing(headline, problems))
    return settings


def _inexpressible(run: RunSettings) -> list[str]:
    expressible = {
        "head": run.head.endswith("@LMHead"),
        "norm_type": run.norm_type == "pre",
        "pos_emb_type": run.pos_emb_type == "rope",
        "rope_theta": run.rope_theta is not None or run.pos_emb_type != "rope",
        "n_layers": not (run.half_layers and run.n_layers % 2),
        "num_heads": run.hidden_size % (2 * run.num_heads) == 0,
    }
    return [
        f"{name}: hrm_text cannot express {getattr(run, name)!r} in this model"
        for name, fine in expressible.items()
        if not fine
    ]


def _differences_of_h(run: RunSettings) -> list[str]:
    override = run.H_override or {}
    # The trainer halves the layers first, and applies the override to the result.
    halved = {"n_layers": run.layers_per_stack}
    high = RunSettings.model_validate(run.model_dump() | halved | override | {"half_layers": False})
    shared = (
        *("layers_per_stack", "hidden_size", "num_heads", "intermediate_size", "embedding_std"),
        *("attn_type", "norm_type", "norm_eps", "pos_emb_type", "rope_theta"),
    )
    differing = [name for name in shared if getattr(high, name) != getattr(run, name)]
    differing += [name for name in override if name not in RunSettings.model_fields]
    if not differing:
        return []
    return [f"H_override: hrm_text cannot express {override}, which changes {', '.join(differing)}"]
