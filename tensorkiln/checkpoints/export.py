"""What a model family's adapter returns, and what the adapters share."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tensorkiln.checkpoints.readers.stored import StoredTensor, Weight
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.headers import FLOATS

if TYPE_CHECKING:
    from torch import Tensor

DIFFUSERS_CLASS = "_class_name"
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "module"}

ReferenceLogits = Callable[["Tensor", list[int]], "Tensor"]
"""Logits for a batch of ids, given the length of each row's prefix."""


@dataclass(frozen=True)
class Lora:
    """A LoRA as peft takes it, before it was merged."""

    config: dict[str, object]
    tensors: dict[str, Weight]
    base: dict[str, Weight]
    changed_its_base: bool
    """Then it fits no published model."""


@dataclass(frozen=True)
class Export:
    tensors: dict[str, Weight]
    """By their Hugging Face names."""
    dropped: dict[str, list[str]]
    """The keys left out, under the rule that leaves them out."""
    files: dict[str, bytes]
    """The configs and the tokenizer."""
    uses_ema: bool
    dtype: str
    notes: list[str] = field(default_factory=list)
    """What the user must be told."""
    tied: list[tuple[Weight, Weight]] = field(default_factory=list)
    """Pairs that must be equal, because only one of the two is written."""
    uncast: Collection[str] = ()
    """The tensors that keep the dtype they were saved in."""
    reference: ReferenceLogits | None = None
    prompt: list[int] | None = None
    """Ids to generate from, where the family has a prompt format."""
    lora: Lora | None = None

    def dtype_of(self, name: str, weight: Weight) -> str:
        return self.dtype if weight.dtype in FLOATS and name not in self.uncast else weight.dtype

    @property
    def is_diffusers(self) -> bool:
        return DIFFUSERS_CLASS in json.loads(self.files["config.json"])


def without_wrappers(name: str) -> str:
    """A name as it was before torch.compile, activation checkpointing or DDP wrapped it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def by_plain_name(named: Iterable[tuple[str, StoredTensor]]) -> dict[str, StoredTensor]:
    plain: dict[str, StoredTensor] = {}
    for name, tensor in named:
        if (other := plain.setdefault(without_wrappers(name), tensor)) is not tensor:
            raise InputError(
                f"The checkpoint's {other.key!r} and {tensor.key!r} are one name once wrappers "
                "are stripped. Save the model only once."
            )
    return plain


def json_file(value: Mapping[str, object]) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()
