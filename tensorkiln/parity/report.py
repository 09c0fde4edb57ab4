"""The whole parity check of one decoder."""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from tensorkiln.core.checks import Check
from tensorkiln.core.errors import InputError
from tensorkiln.core.progress import log
from tensorkiln.parity import tiny
from tensorkiln.parity.accounting import account
from tensorkiln.parity.decoder import Decoder, Runner, in_turn
from tensorkiln.parity.generation import generate_both_ways
from tensorkiln.parity.prefixes import Comparison, compare
from tensorkiln.parity.settings import ParitySettings

_DEFAULT_POSITIONS = 16

Report = dict[str, Any]


def check_model(name: str | None, settings: ParitySettings) -> tuple[Report, list[Check]]:
    """Check a folder or Hub model; with no name, a tiny decoder that is trained first."""
    if settings.temperature == 0 and settings.top_k != ParitySettings().top_k:
        log.warning("--top-k is not used: at --temperature 0 nothing is sampled.")
    if name is not None:
        from tensorkiln.parity.loading import load

        return check_decoder(load(name, settings.dtype), settings)
    if settings.dtype != "float32":
        raise InputError("--dtype: the tiny decoder computes in float32. Name a MODEL.")
    decoder, loss = tiny.train()
    report, checks = check_decoder(decoder, settings)
    return report | {"training_final_validation_loss": loss}, checks


@torch.no_grad()
def check_decoder(
    decoder: Decoder,
    settings: ParitySettings,
    prompt: list[int] | None = None,
    run: Runner = in_turn,
) -> tuple[Report, list[Check]]:
    """`prompt` holds ids to use in place of the settings' text."""
    prompt = prompt or decoder.encode(settings.prompt)
    limit = settings.context or decoder.context_limit or len(prompt) + _DEFAULT_POSITIONS
    if settings.prompt is None:
        prompt = prompt[: limit - 1]
    _require_possible(decoder, settings, prompt, limit)
    length = settings.context or min(limit, _DEFAULT_POSITIONS)
    context = settings.context or min(limit, len(prompt) + _DEFAULT_POSITIONS)

    cold = settings.model_copy(update={"temperature": 0})
    comparison, (greedy, greedy_check), (sampled, sampled_check), (size, size_check) = run(
        [
            partial(compare, decoder, length, settings.seed, run),
            partial(generate_both_ways, "greedy", decoder, prompt, context, cold),
            partial(generate_both_ways, "sampled", decoder, prompt, context, settings),
            partial(account, decoder, length),
        ]
    )
    checks = [*_judge(comparison), greedy_check, sampled_check, size_check]
    report = {
        "passed": not any(check.blocks for check in checks),
        **asdict(comparison),
        "context": context,
        "greedy": asdict(greedy),
        "sampled": asdict(sampled),
        "cache_at_context_limit": asdict(size),
        "checks": [asdict(check) for check in checks],
        "torch_version": str(torch.__version__),
    }
    return report, checks


def _require_possible(
    decoder: Decoder, settings: ParitySettings, prompt: list[int], limit: int
) -> None:
    if decoder.context_limit and limit > decoder.context_limit:
        raise InputError(f"--context: the model has only {decoder.context_limit} positions.")
    if settings.top_k > decoder.vocabulary_size:
        raise InputError(f"--top-k: choose from 1 to {decoder.vocabulary_size}, the vocabulary.")
    if not 1 <= len(prompt) <= limit:
        raise InputError(f"--prompt: it has {len(prompt)} tokens; the context takes 1 to {limit}.")
    if max(prompt) >= decoder.vocabulary_size:
        raise InputError(
            f"The tokenizer gives id {max(prompt)}, past the model's vocabulary of "
            f"{decoder.vocabulary_size}. Use the tokenizer that the model was trained with."
        )


def _judge(comparison: Comparison) -> list[Check]:
    error, limit = comparison.maximum_logit_error, comparison.tolerance
    detail = f"{comparison.prefix_checks} prefixes, token by token and in chunks"
    if comparison.error_by_chunk_size["1"] <= limit < error:
        detail += "; only the chunks are wrong"
    checks = [Check("cached_logits", error <= limit, detail, error, limit)]
    controls = {
        "wrong_position": (comparison.wrong_position_error, "the model ignores position ids"),
        "wrong_layer_cache": (comparison.wrong_layer_cache_error, "no two cache layers are alike"),
    }
    none_applies = all(figure is None for figure, _ in controls.values())
    for name, (figure, why_not) in controls.items():
        if figure is None:
            detail = f"cannot apply: {why_not}"
            if none_applies:
                detail += ", and with no control that shows nothing"
            checks.append(Check(name, False, detail, blocking=none_applies))
        else:
            detail = "the control is caught" if figure > limit else "the control must exceed it"
            checks.append(Check(name, figure > limit, detail, figure, limit))
    return checks
