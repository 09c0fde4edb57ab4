"""Check: the four proofs that a built folder must pass before it is published."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tensorkiln.checkpoints.gate.lazy import forget_recent
from tensorkiln.checkpoints.gate.loading import load
from tensorkiln.checkpoints.gate.lockstep import together
from tensorkiln.checkpoints.gate.logits import check_logits, not_run
from tensorkiln.checkpoints.gate.models import runnable, unrounded, written
from tensorkiln.checkpoints.plan import ReleasePlan
from tensorkiln.checkpoints.readers.stored import StoredTensor, mixture, stored_in
from tensorkiln.checkpoints.readers.tensors import read_tensor, require_intact
from tensorkiln.core.checks import Check, require_passed
from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log, progress
from tensorkiln.core.wording import some
from tensorkiln.parity.pretrained import PretrainedDecoder
from tensorkiln.parity.report import Report, check_decoder
from tensorkiln.parity.settings import ParitySettings
from tensorkiln.store.format.tensors import is_finite


@torch.no_grad()
def check(plan: ReleasePlan, folder: Path) -> tuple[list[Check], Report | None]:
    """The checks and the parity report. Raises `CheckError` at the first check that fails."""
    checks: list[Check] = []

    def require(result: Check) -> None:
        checks.append(result)
        require_passed(refusal(plan), checks)

    require(_check_tensors(plan, folder))
    log.info("Loading the result.")
    state = unrounded(plan.export.tensors) if plan.keeps_lora else written(folder)
    loaded, _, tokenizer = load(plan, state)
    require(loaded)
    if plan.settings.verify == "load":
        skipped = [not_run(name, "skipped by --verify load") for name in ("logits", "kv_cache")]
        return checks + skipped, None
    try:
        model = runnable(plan.export, state)
        require(check_logits(plan, model))
        parity, report = _check_parity(plan, model, tokenizer)
    finally:
        forget_recent()
    require(parity)
    return checks, report


def refusal(plan: ReleasePlan) -> str:
    return f"{plan.checkpoint.folder} was not published: a check failed."


def _check_tensors(plan: ReleasePlan, folder: Path) -> Check:
    export = plan.export
    used = stored_in(plan.used)
    accounted = {stored.key for stored in used}.union(*export.dropped.values())
    require_intact(used)
    for stored in used:
        _require_one_step(plan, stored)
    problems = dict.fromkeys(sorted(plan.index.keys() - accounted), "is neither mapped nor dropped")
    for head, embedding in export.tied:
        if not torch.equal(read_tensor(head), read_tensor(embedding)):
            problems[head.key] = f"differs from {embedding.key}, though the config ties them"

    with progress("Checking", len(plan.tensors), "tensors") as advance:
        for file, names in plan.shards.items():
            for name in names:
                if problem := _fault_of(plan, folder / file, name):
                    problems[name] = problem
                advance(1)
    fine = f"{len(plan.tensors)} tensors are finite and equal to their sources"
    detail = some(f"{key} {problem}" for key, problem in problems.items()) or fine
    return Check("tensors", not problems, detail, len(problems), 0, list(problems))


def _require_one_step(plan: ReleasePlan, stored: StoredTensor) -> None:
    for copy in stored.copies:
        theirs = read_tensor(copy)
        ours = read_tensor(stored, copy.dtype)
        if torch.equal(ours, theirs):
            continue
        # A trainer may round to the other neighbour.
        step = torch.finfo(theirs.dtype) if theirs.is_floating_point() else None
        if not (step and torch.allclose(ours, theirs, step.eps, step.tiny, equal_nan=True)):
            files = some(
                sorted({chunk.file.name for one in (stored, copy) for chunk in one.chunks})
            )
            raise mixture(plan.checkpoint.folder, f"{files} disagree about {stored.key}")


def _fault_of(plan: ReleasePlan, file: Path, name: str) -> str | None:
    weight = plan.tensors[name]
    source = read_tensor(weight) if isinstance(weight, StoredTensor) else weight.compute()
    if not is_finite(source):
        return "is not finite in the checkpoint"
    source = source.to(getattr(torch, plan.dtype_of(name)))
    if not is_finite(source):
        return f"overflows {plan.export.dtype}; choose another --dtype"
    try:
        with safe_open(file, "pt") as shard:
            written: Tensor = shard.get_tensor(name)
    except SafetensorError as error:
        return f"cannot be read back: {error}"
    same = written.dtype == source.dtype and torch.equal(written, source)
    return None if same else "differs from its source"


def _check_parity(plan: ReleasePlan, model: Any, tokenizer: Any) -> tuple[Check, Report | None]:
    if plan.keeps_lora:
        return not_run("kv_cache", "an adapter has no cache of its own"), None
    try:
        decoder = PretrainedDecoder(model, tokenizer)
    except InputError:
        return not_run("kv_cache", f"{type(model).__name__} does not decode with a cache"), None
    log.info("Comparing cached with full decoding.")
    try:
        report, checks = check_decoder(decoder, ParitySettings(), plan.export.prompt, together)
    except InputError as error:
        return Check("kv_cache", False, f"{error} --verify load skips this check."), None
    failed = [result for result in checks if result.blocks]
    detail = "; ".join(map(str, failed)) or checks[0].detail
    figure, limit = report["maximum_logit_error"], report["tolerance"]
    names = [result.name for result in failed]
    return Check("kv_cache", not failed, detail, figure, limit, names), report
