"""Which of the weights that transformers was given did not reach the model."""

from collections.abc import Iterable
from typing import Any

from transformers.core_model_loading import revert_weight_conversion


def unused_weights(model: Any, given: Iterable[str]) -> list[str]:
    """Unlike `unexpected_keys`, this has those that a model's class passes over, such as `mtp.`."""
    state = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    prefix = f"{model.base_model_prefix}."
    # A file may have the names in memory or those of `save_pretrained`, with the prefix or not.
    names = (*state, *revert_weight_conversion(model, dict(state)))
    known = {name.removeprefix(prefix) for name in names}
    return sorted(name for name in given if name.removeprefix(prefix) not in known)
