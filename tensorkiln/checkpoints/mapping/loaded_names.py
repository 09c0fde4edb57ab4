"""A saved model's tensors by the names that they get on loading, which are those that peft uses."""

from pathlib import Path

import torch
from transformers.core_model_loading import revert_weight_conversion

from tensorkiln.checkpoints.gate.models import new_model
from tensorkiln.checkpoints.readers.stored import Weight


def with_loaded_names(weights: dict[str, Weight], folder: Path) -> dict[str, Weight]:
    """`folder` has their config. A tensor that loading fuses or reshapes keeps its saved name."""
    loaded = {}
    try:
        model = new_model(folder)
        for name, tensor in model.state_dict().items():
            shell = torch.empty(tensor.shape, device="meta")
            for saved, one in revert_weight_conversion(model, {name: shell}).items():
                if one is shell:
                    loaded[saved] = name
    except Exception:  # the caller then names the weights that it lacks
        return weights
    return {loaded.get(name, name): weight for name, weight in weights.items()}
