"""Check: the four proofs that a built folder must pass before it is published."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tensorkiln.checkpoints.plan import Plan
from tensorkiln.checkpoints.tensors import read_tensor, require_intact
from tensorkiln.checkpoints.tokenizer import VOCABULARY_FILES
from tensorkiln.core.checks import Check, require_passed
from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log, progress
from tensorkiln.core.wording import first_line, some
from tensorkiln.parity.decoder import largest_difference, largest_magnitude
from tensorkiln.parity.pretrained import PretrainedDecoder
from tensorkiln.parity.report import Report, check_decoder
from tensorkiln.parity.settings import ParitySettings

# Both sides compute in float32 from the same rounded weights, so the export's dtype does not
# loosen this share of the largest logit.
_RELATIVE_LOGIT_TOLERANCE = 5e-4
_LOGIT_TOKENS = 48


@torch.no_grad()
def check(plan: Plan, folder: Path) -> tuple[list[Check], Report | None]:
    """The checks and the parity report. Raises `CheckError` at the first check that fails."""
    checks: list[Check] = []

    def require(result: Check) -> None:
        checks.append(result)
        require_passed(f"{plan.checkpoint.folder} was not published: a check failed.", checks)

    require(_check_tensors(plan, folder))
    log.info("Loading the result in transformers.")
    loaded, model, tokenizer = _load(plan, folder, plan.export.dtype)
    require(loaded)
    if plan.settings.verify == "load":
        skipped = [_not_run(name, "skipped by --verify load") for name in ("logits", "kv_cache")]
        return checks + skipped, None
    if plan.export.dtype != "float32":
        del model
        again, model, _ = _load(plan, folder, "float32")
        if not again.passed:
            require(replace(again, detail=f"{again.detail}. --verify load needs half the memory"))
    require(_check_logits(plan, model))
    parity, report = _check_parity(plan, model, tokenizer)
    require(parity)
    return checks, report


def _not_run(name: str, why: str) -> Check:
    return Check(name, False, f"not run: {why}", blocking=False)


def _counted(name: str, problems: dict[str, str], fine: str) -> Check:
    detail = some(f"{key} {problem}" for key, problem in problems.items()) or fine
    return Check(name, not problems, detail, len(problems), 0, list(problems))


def _check_tensors(plan: Plan, folder: Path) -> Check:
    export = plan.export
    accounted = {stored.key for stored in export.tensors.values()}.union(*export.dropped.values())
    problems = dict.fromkeys(sorted(plan.index.keys() - accounted), "is neither mapped nor dropped")
    for head, embedding in export.tied:
        if not torch.equal(read_tensor(head), read_tensor(embedding)):
            problems[head.key] = f"differs from {embedding.key}, though the config ties them"

    with progress("Checking", len(export.tensors), "tensors") as advance:
        for file, names in plan.shards.items():
            for name in names:
                require_intact(export.tensors[name])
                if problem := _fault_of(plan, folder / file, name):
                    problems[name] = problem
                advance(1)
    fine = f"{len(export.tensors)} tensors are finite and equal to their sources"
    return _counted("tensors", problems, fine)


def _fault_of(plan: Plan, file: Path, name: str) -> str | None:
    source = read_tensor(plan.export.tensors[name])
    if not source.isfinite().all():
        return "is not finite in the checkpoint"
    source = source.to(getattr(torch, plan.dtype_of(name)))
    if not source.isfinite().all():
        return f"overflows {plan.export.dtype}; choose another --dtype"
    try:
        with safe_open(file, "pt") as shard:
            written: Tensor = shard.get_tensor(name)
    except SafetensorError as error:
        return f"cannot be read back: {error}"
    same = written.dtype == source.dtype and torch.equal(written, source)
    return None if same else "differs from its source"


def _load(plan: Plan, folder: Path, dtype: str) -> tuple[Check, Any, Any]:
    local: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    tokenizer = None
    try:
        config = transformers.AutoConfig.from_pretrained(folder, **local)
        architecture = (config.architectures or ["AutoModelForCausalLM"])[0]
        model, loading = getattr(transformers, architecture).from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **local,
        )
        if not plan.export.files.keys().isdisjoint(VOCABULARY_FILES):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **local)
    except Exception as error:  # whatever stops transformers here would stop the user too
        return Check("loads", False, f"{type(error).__name__}: {first_line(error)}"), None, None
    problems = {
        **dict.fromkeys(sorted(loading["missing_keys"]), "is missing"),
        **dict.fromkeys(sorted(loading["unexpected_keys"]), "is unexpected"),
        **{key: "has the wrong shape" for key, *_ in sorted(loading["mismatched_keys"])},
    }
    fine = f"as {type(model).__name__}, with nothing missing, unexpected or re-initialised"
    if rounded := _rounded_needlessly(plan, model):
        fine += (
            f"; it keeps {some(rounded)} in float32, which the release has rounded to "
            f"{plan.export.dtype}. --dtype float32 keeps them exact"
        )
        log.warning("The result loads %s.", fine)
    return _counted("loads", problems, fine), model, tokenizer


def _rounded_needlessly(plan: Plan, model: Any) -> list[str]:
    """Those that transformers holds in float32 though the model is loaded in the export's dtype."""
    if model.config.dtype == torch.float32:
        return []
    return [
        name
        for name, tensor in model.state_dict().items()
        if (stored := plan.export.tensors.get(name))
        and tensor.dtype == torch.float32
        and stored.dtype == "float32" != plan.dtype_of(name)
    ]


def _check_logits(plan: Plan, model: Any) -> Check:
    if plan.export.reference is None:
        return _not_run(
            "logits", "for this family of checkpoints there is no independent reference"
        )
    log.info("Comparing its logits with the reference.")
    length = min(_LOGIT_TOKENS, model.config.max_position_embeddings)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (3, length), generator=generator)
    prefixes = [0, length // 4, length - 1]
    expected = plan.export.reference(ids, prefixes)

    in_prefix = (torch.arange(length) < torch.tensor(prefixes)[:, None]).long()
    plain = model(input_ids=ids[:1], use_cache=False).logits
    prefixed = model(input_ids=ids[1:], token_type_ids=in_prefix[1:], use_cache=False).logits
    errors = largest_difference(plain, expected[:1]), largest_difference(prefixed, expected[1:])
    limit = _RELATIVE_LOGIT_TOLERANCE * largest_magnitude(expected)
    detail = "off the reference by {:.3g} without a prefix and {:.3g} with one".format(*errors)
    return Check("logits", max(errors) <= limit, detail, max(errors), limit)


def _check_parity(plan: Plan, model: Any, tokenizer: Any) -> tuple[Check, Report | None]:
    log.info("Comparing cached with full decoding.")
    try:
        decoder = PretrainedDecoder(model, tokenizer)
        report, checks = check_decoder(decoder, ParitySettings(), plan.export.prompt)
    except InputError as error:
        return Check("kv_cache", False, f"{error} --verify load skips this check."), None
    failed = [result for result in checks if result.blocks]
    detail = "; ".join(map(str, failed)) or checks[0].detail
    figure, limit = report["maximum_logit_error"], report["tolerance"]
    names = [result.name for result in failed]
    return Check("kv_cache", not failed, detail, figure, limit, names), report
