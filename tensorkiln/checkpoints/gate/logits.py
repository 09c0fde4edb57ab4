"""The `logits` check: the release against a witness, or else against an independent pass."""

import warnings
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from tensorkiln.checkpoints.export import Export, Lora, json_file
from tensorkiln.checkpoints.gate.lockstep import together
from tensorkiln.checkpoints.gate.models import runnable, small_files, unrounded
from tensorkiln.checkpoints.mapping.lora_config import FACTOR, PEFT
from tensorkiln.checkpoints.plan import ReleasePlan, plan
from tensorkiln.checkpoints.readers.tensors import read_tensor
from tensorkiln.checkpoints.witness import Witness, main_output, read_witness
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log
from tensorkiln.core.wording import first_line
from tensorkiln.parity.decoder import largest_difference, largest_magnitude

# Both sides compute in float32 from the same weights, so the export's dtype does not loosen this
# share of the largest logit.
_RELATIVE_LOGIT_TOLERANCE = 5e-4
# A model that ran in 16 bits is held by the root mean square, which its rounding moves less.
_RELATIVE_RMS_TOLERANCE = {"float16": 0.02, "bfloat16": 0.08}
_LOGIT_TOKENS = 48
HOW_TO_COMPARE = (
    "so a wrong config.json would go unnoticed. To compare them, call "
    "tensorkiln.save_witness(FOLDER, model, **inputs) in the training loop when it saves FOLDER"
)


def not_run(name: str, why: str) -> Check:
    return Check(name, False, f"not run: {why}", blocking=False)


def check_logits(planned: ReleasePlan, model: Any) -> Check:
    """Every oracle that there is must agree. `model` has the weights as they were written."""
    export, results = planned.export, []
    if planned.witness:
        results.append(_against_witness(planned, read_witness(planned.witness)))
    if export.reference:
        results.append(_against_reference(export, model))
    elif export.lora and takes_ids(model):
        results.append(_against_peft(export, export.lora))
    if not results:
        why = "the checkpoint has no witness, and this model no independent reference. Logits were"
        return not_run("logits", f"{why} not compared, {HOW_TO_COMPARE}")
    worst = max(results, key=lambda one: (not one.passed, (one.figure or 0) / (one.limit or 1)))
    detail = "; ".join(one.detail for one in results)
    return Check("logits", worst.passed, detail, worst.figure, worst.limit)


def takes_ids(model: Any) -> bool:
    return (
        getattr(model, "main_input_name", "") == "input_ids" and not model.config.is_encoder_decoder
    )


def _output(model: Any, /, **inputs: Any) -> Tensor:
    return main_output(together([lambda: model(**inputs)])[0])


def _against_witness(planned: ReleasePlan, witness: Witness) -> Check:
    log.info("Comparing its output with the witness.")
    result = _compare(planned.export, witness, "the witness")
    if result.passed or not planned.export.uses_ema:
        return result
    # The live model has the raw weights, and they share the config and the names with their EMA.
    try:
        raw = plan(
            planned.checkpoint, planned.settings.model_copy(update={"ckpt_use_ema": "false"})
        )
    except InputError:
        return result
    return _compare(raw.export, witness, "the witness, with the raw weights in the EMA's place,")


def _compare(export: Export, witness: Witness, name: str) -> Check:
    """The weights are those before the cast, and `tensors` has held the written ones to them."""
    model, expected = runnable(export, unrounded(export.tensors)), witness.output
    try:
        output = _output(model, **witness.inputs)
    except (InputError, OSError):
        raise
    except Exception as fault:  # the model's own code, which can raise anything
        detail = (
            f"{type(model).__name__} fails on the witness's inputs ({first_line(fault)}). Give "
            "save_witness the arguments that this class takes"
        )
        return Check("logits", False, detail)
    if output.shape[-1] != expected.shape[-1] or output.numel() != expected.numel():
        shapes = f"{list(output.shape)}, and the witness has {list(expected.shape)}"
        return Check("logits", False, f"its output has the shape {shapes}")
    output = output.reshape(expected.shape)  # some trainers pack a batch into one row
    mask = witness.inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == expected.shape[:-1]:
        output, expected = output[mask.bool()], expected[mask.bool()]  # kernels differ on padding

    error = largest_difference(output, expected)
    limit = _RELATIVE_LOGIT_TOLERANCE * largest_magnitude(expected)
    if witness.precision != "float32":
        error = min(error, (output - expected).square().mean().sqrt().nan_to_num(error).item())
        limit = _RELATIVE_RMS_TOLERANCE[witness.precision] * expected.std(correction=0).item()
    detail = f"off {name} by {error:.3g} (it ran in {witness.precision})"
    if not limit:
        return Check("logits", False, "the witness's output is constant, so it shows nothing")
    if error > limit:
        detail += ". Check config.json and any alpha against the run, and that both are of one step"
    return Check("logits", error <= limit, detail, error, limit)


def _ids(model: Any) -> Tensor:
    config = model.config.get_text_config()
    length = min(_LOGIT_TOKENS, getattr(config, "max_position_embeddings", 0) or _LOGIT_TOKENS)
    return torch.randint(config.vocab_size, (3, length), generator=torch.Generator().manual_seed(0))


def _against_reference(export: Export, model: Any) -> Check:
    assert export.reference is not None
    log.info("Comparing its logits with the reference.")
    ids = _ids(model)
    length = ids.shape[1]
    prefixes = [0, length // 4, length - 1]
    expected = export.reference(ids, prefixes)
    limit = _RELATIVE_LOGIT_TOLERANCE * largest_magnitude(expected)
    if not hasattr(model.config, "prefix_lm"):
        error = largest_difference(_output(model, input_ids=ids, use_cache=False), expected)
        detail = f"off the reference by {error:.3g}; only a witness can confirm config.json"
        return Check("logits", error <= limit, detail, error, limit)

    in_prefix = (torch.arange(length) < torch.tensor(prefixes)[:, None]).long()
    plain, prefixed = together(
        [
            lambda: model(input_ids=ids[:1], use_cache=False).logits,
            lambda: model(input_ids=ids[1:], token_type_ids=in_prefix[1:], use_cache=False).logits,
        ]
    )
    errors = largest_difference(plain, expected[:1]), largest_difference(prefixed, expected[1:])
    detail = "off the reference by {:.3g} without a prefix and {:.3g} with one".format(*errors)
    return Check("logits", max(errors) <= limit, detail, max(errors), limit)


def _against_peft(export: Export, lora: Lora) -> Check:
    from peft import PeftModel

    log.info("Comparing its logits with those of the unmerged model in peft.")
    merged = runnable(export, unrounded(export.tensors))
    ids = _ids(merged)
    # The base weights are the run's own, so no initialisation may change them again.
    config = lora.config | {"init_lora_weights": True, "task_type": None}
    if config.get("ensure_weight_tying"):  # this model is untied, so peft would miss its head
        factors = filter(None, map(FACTOR.fullmatch, lora.tensors))
        config["target_modules"] = sorted({one["module"].removeprefix(PEFT) for one in factors})
    files = {
        "adapter_config.json": json_file(config),
        "adapter_model.safetensors": save({n: read_tensor(t) for n, t in lora.tensors.items()}),
    }
    with small_files(files) as folder, warnings.catch_warnings(action="ignore"):
        try:
            unmerged = PeftModel.from_pretrained(runnable(export, unrounded(lora.base)), folder)
        except (InputError, OSError):
            raise
        except Exception as fault:  # whatever stops peft here would stop the user too
            return Check("logits", False, f"peft does not take the adapter: {first_line(fault)}")
    expected = _output(unmerged.eval(), input_ids=ids)
    error = largest_difference(_output(merged, input_ids=ids), expected)
    limit = _RELATIVE_LOGIT_TOLERANCE * largest_magnitude(expected)
    detail = f"off the unmerged model by {error:.3g}; only a witness can confirm the configs"
    return Check("logits", error <= limit, detail, error, limit)
