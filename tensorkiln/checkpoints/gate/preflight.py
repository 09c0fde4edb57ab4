"""What the gate can know before any tensor is read. A dry run and a real run both begin here."""

import json
from typing import Any

import torch

from tensorkiln.checkpoints.gate.checks import refusal
from tensorkiln.checkpoints.gate.loading import load
from tensorkiln.checkpoints.gate.models import new_model, small_files, stand_ins
from tensorkiln.checkpoints.gate.vocabulary import tokens_past_vocabulary
from tensorkiln.checkpoints.mapping.saved_names import with_saved_names
from tensorkiln.checkpoints.plan import ReleasePlan
from tensorkiln.checkpoints.witness import read_witness
from tensorkiln.core.checks import Check, require_passed
from tensorkiln.core.wording import some
from tensorkiln.parity.weights import unused_weights


def preflight(plan: ReleasePlan) -> tuple[ReleasePlan, list[str]]:
    """The plan with the names to write, and what the user must be told."""
    if json.loads(plan.export.files["config.json"]).get("quantization_config"):
        detail = (
            "the config has a quantization_config, and the release is not quantised. "
            "Remove that key, or use the config of the unquantised model."
        )
        require_passed(refusal(plan), [Check("loads", False, detail)])
    loads, model, tokenizer = load(plan, stand_ins(plan.export))
    require_passed(refusal(plan), [loads])
    if plan.witness and plan.settings.verify == "full":
        read_witness(plan.witness)
    notes = []
    if not plan.keeps_lora and (rounded := _rounded_needlessly(plan, model)):
        notes.append(
            f"{type(model).__name__} keeps {some(rounded)} in float32, and the release has them "
            f"rounded to {plan.export.dtype}. --dtype float32 keeps them exact."
        )
    if plan.export.is_diffusers:
        return plan, notes

    if unused := unused_weights(model, plan.export.tensors):
        notes.append(f"{type(model).__name__} does not use {some(unused)}, which the release has.")
    if tokens := tokens_past_vocabulary(model, tokenizer).others:
        notes.append(
            f"The tokenizer puts {some(tokens)} past the model's vocabulary, so the model fails "
            "on any input that has one."
        )
    with small_files(plan.export.files) as folder:
        return with_saved_names(plan, new_model(folder)), notes


def _rounded_needlessly(plan: ReleasePlan, model: Any) -> list[str]:
    """Those that the library holds in float32 though the model is loaded in the export's dtype."""
    return [
        name
        for name, tensor in model.state_dict().items()
        if (stored := plan.export.tensors.get(name))
        and tensor.dtype == torch.float32
        and stored.dtype == "float32" != plan.dtype_of(name)
    ]
