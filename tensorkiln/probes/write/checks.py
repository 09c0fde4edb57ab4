"""What builds found, as named checks. They come from the records, so no item is read again."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorkiln.core.checks import Check, CheckError
from tensorkiln.core.errors import KilnError
from tensorkiln.core.wording import MAX_LISTED_PROBLEMS, counted, some
from tensorkiln.probes.read.manifest import shapes_of
from tensorkiln.probes.write.plan import Item, ProbePlan

ITEM_CHECKS = {
    "snapshots_present": "Every required prompt has a snapshot.",
    "snapshots_readable": "Each snapshot is whole, and holds only allowed types.",
    "snapshots_steady": "No snapshot changed while it was read.",
    "prompt_ids_match": "The prompt id inside a snapshot is the one in its name.",
    "records_complete": "Every layer has a record for every chunk and step.",
    "shapes_agree": "A snapshot's records are float matrices of one shape.",
    "values_finite": "No value is NaN or infinite.",
    "values_fit_float16": "No value overflows float16.",
    "duplicates_agree": "Several snapshots of one prompt give the same item.",
    "items_equal_snapshots": "Read back, a token of every record equals numpy's conversion.",
}
DATASET_CHECKS = {
    "widths_agree": "A layer has one width in all items of a family.",
    "recordings_agree": "A recorded folder has one set of layers and options.",
    "tokens_match_coords": "An item has as many coords as tokens.",
    "timesteps_match_steps": "An item has as many timesteps as steps.",
    "prompts_agree": "A prompt id has the same text in every family.",
}
_WORTH_A_RETRY = {"snapshots_steady", "items_equal_snapshots"}
_PLACEHOLDER = re.compile(r"(prompt_\d+)?")


class BadItemsError(CheckError):
    """Lists every bad item, where a `CheckError` would stop at twenty."""

    def __init__(self, checks: Sequence[Check]) -> None:
        self.checks = list(checks)
        KilnError.__init__(self, describe_bad(checks))
        if _WORTH_A_RETRY.isdisjoint(check.name for check in checks if check.blocks):
            self.exit_status = 2  # the input is at fault, so a retry cannot help


def describe_bad(checks: Sequence[Check]) -> str:
    failed = [check for check in checks if check.blocks]
    count = len({name for check in failed for name in check.offenders})
    headline = (
        f"{counted(count, 'items')} bad or missing. Nothing was published; the rest are kept."
    )
    return "\n  ".join([headline, *(line for c in failed for line in c.detail.split("\n"))])


def require_good(checks: Sequence[Check]) -> None:
    if any(check.blocks for check in checks):
        raise BadItemsError(checks)


def item_checks(items: Sequence[Item]) -> list[Check]:
    found: dict[str, dict[str, str]] = {name: {} for name in ITEM_CHECKS}
    absent = defaultdict(list)
    for item in items:
        for name, problem in item.record.get("problems", {}).items():
            found[name][item.name] = problem
        if item.state == "absent":
            absent[item.family, item.reason].append(item)
    for (family, reason), group in absent.items():
        prompts = some([item.prompt_id for item in group], most=20)
        problem = f"{family} has {reason} for prompt {prompts}. Lower --max-prompts, or use `all`."
        found["snapshots_present"] |= {item.name: problem for item in group}
    return [_check(name, problems) for name, problems in found.items()]


def dataset_checks(items: Sequence[Item]) -> list[Check]:
    good = [item for item in items if "shape" in item.record]
    coords, timesteps, texts = {}, {}, {}
    first_with_text: dict[int, Item] = {}
    for item in good:
        _, steps, tokens, _ = item.record["shape"]
        may_lack = (0,) if "recorder" in item.record else ()
        if (count := item.record["coords_count"]) not in (tokens, *may_lack):
            coords[item.name] = f"{item.family} has {tokens} tokens but {count} coords."
        if (count := item.record["timesteps_count"]) not in (steps, *may_lack):
            timesteps[item.name] = f"{item.family} has {count} timesteps but {steps} steps."
        if not _PLACEHOLDER.fullmatch(text := item.record["prompt"]):
            first = first_with_text.setdefault(item.prompt_id, item)
            if text != first.record["prompt"]:
                texts[item.name] = (
                    f"prompt {item.prompt_id} is {first.record['prompt']!r} in {first.family} "
                    f"but {text!r} in {item.family}."
                )
    return [
        _check("widths_agree", _odd_widths(good)),
        _check("recordings_agree", _odd_recordings(good)),
        _check("tokens_match_coords", coords, blocking=False),
        _check("timesteps_match_steps", timesteps, blocking=False),
        _check("prompts_agree", texts, blocking=False),
    ]


def _odd_widths(items: Sequence[Item]) -> dict[str, str]:
    def widths(item: Item) -> dict[str, Any]:
        return {role: shape[3] for role, shape in shapes_of(item.record).items()}

    return {
        item.name: f"{item.sources[0]} has width {width}, and other {item.family} snapshots have "
        f"{usual} for {role}. Keep one model's snapshots under one root."
        for item, role, width, usual in _unusual(items, widths)
    }


def _odd_recordings(items: Sequence[Item]) -> dict[str, str]:
    return {
        item.name: f"{item.sources[0]} was recorded with {option}={value}, and other "
        f"{item.family} snapshots with {usual}. Record it again, or move it to another folder."
        for item, option, value, usual in _unusual(items, lambda i: i.record.get("recorder", {}))
    }


def _unusual(
    items: Sequence[Item], values_of: Callable[[Item], dict[str, Any]]
) -> Iterator[tuple[Item, str, str, str]]:
    """Each item's first key whose value is not the commonest in its family, and both values."""
    values = [{key: repr(value) for key, value in values_of(item).items()} for item in items]
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for item, own in zip(items, values, strict=True):
        for key, value in own.items():
            counts[item.family, key][value] += 1
    for item, own in zip(items, values, strict=True):
        for key, value in own.items():
            if value != (usual := counts[item.family, key].most_common(1)[0][0]):
                yield item, key, value, usual
                break


def warnings_of(plan: ProbePlan) -> list[str]:
    """What is not used, and what the checks that do not block have found."""
    failed = [c for c in dataset_checks(plan.wanted) if not c.passed and not c.blocking]
    lines = [line for check in failed for line in _first_lines(check)]
    return [*plan.unused, *lines]


def _first_lines(check: Check) -> list[str]:
    lines = check.detail.split("\n")
    if (more := len(lines) - MAX_LISTED_PROBLEMS) > 0:
        return [*lines[:MAX_LISTED_PROBLEMS], f"{check.name} fails for {more:,} more."]
    return lines


def _check(name: str, problems: dict[str, str], *, blocking: bool = True) -> Check:
    detail = "\n".join(dict.fromkeys(problems.values()))
    return Check.of_offenders(name, problems, detail, blocking=blocking)
