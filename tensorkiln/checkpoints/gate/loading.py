"""The `loads` check: the library takes the release, with every weight in its place."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import transformers

from tensorkiln.checkpoints.gate.models import LOCAL, State, fill, small_files
from tensorkiln.checkpoints.gate.vocabulary import tokens_past_vocabulary
from tensorkiln.checkpoints.plan import ReleasePlan
from tensorkiln.checkpoints.tokenizer import VOCABULARY_FILES
from tensorkiln.core.checks import Check
from tensorkiln.core.wording import counted, first_line, some

# For keys that the model has no place for, the first pattern that one of them has says why.
_CAUSES = {
    r"\.base_layer\.|^base_model\.model\.|\.lora_": (
        "These are the names of a peft adapter that is not merged here. Load it in peft, and call "
        "merge_and_unload() and save_pretrained()."
    ),
    r"^layers\.\d+\.(attention|feed_forward|moe)\.": (
        "These are torchtitan's names, beyond those of its Llama and dense Qwen3. Export the model "
        "with torchtitan."
    ),
    r"\.(weight_scale(_inv)?|scale_weight|qweight|absmax|SCB)\b": (
        "These weights are quantised. Save the unquantised weights."
    ),
}


class Loaded(NamedTuple):
    check: Check
    model: Any = None
    tokenizer: Any = None


def load(plan: ReleasePlan, state: State) -> Loaded:
    tokenizer = None
    try:
        with small_files(plan.export.files) as folder:
            model, report = fill(folder, state, plan.export.dtype)
            if not plan.export.files.keys().isdisjoint(VOCABULARY_FILES):
                tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **LOCAL)
    except Exception as error:  # whatever stops the library here would stop the user too
        return Loaded(Check("loads", False, f"{type(error).__name__}: {first_line(error)}"))
    return Loaded(_judge(model, tokenizer, report), model, tokenizer)


def _judge(model: Any, tokenizer: Any, report: dict[str, Any]) -> Check:
    missing, unexpected = sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
    shapes = {
        key: f"{key} is {list(saved)}, not {list(wanted)}"
        for key, saved, wanted in sorted(report["mismatched_keys"])
    }
    groups = {"missing": missing, "unexpected": unexpected, "of another shape": [*shapes.values()]}
    if offenders := [*missing, *unexpected, *shapes]:
        faults = [
            f"{counted(len(keys), 'keys')} {fault} ({some(keys, 3)})"
            for fault, keys in groups.items()
            if keys
        ]
        detail = f"{'; '.join(faults)}. {_cause(missing, unexpected)}"
        return Check.of_offenders("loads", offenders, detail)
    if needed := tokens_past_vocabulary(model, tokenizer).needed:
        detail = (
            f"every prompt or answer needs {some(needed)}, which the tokenizer puts past the "
            "model's vocabulary. Give --tokenizer-path the one that the run was trained with, or "
            "call resize_token_embeddings(len(tokenizer)) before training."
        )
        return Check.of_offenders("loads", needed, detail)
    fine = f"as {type(model).__name__}, with nothing missing, unexpected or re-initialised"
    return Check("loads", True, fine, 0, 0)


def _cause(missing: Sequence[str], unexpected: Sequence[str]) -> str:
    for pattern, cause in _CAUSES.items():
        if any(re.search(pattern, key) for key in unexpected):
            return cause
    wanted = set(missing)
    prefixes = Counter(
        key[: dot.end()]
        for key in unexpected
        for dot in re.finditer(r"\.", key)
        if key[dot.end() :] in wanted
    )
    if prefixes:
        return (
            f"The names have the prefix {prefixes.most_common(1)[0][0]!r}. Save the state dict of "
            "the transformers model itself, not that of its wrapper."
        )
    return "Use the config of the model that was trained, as it was when it was saved."
