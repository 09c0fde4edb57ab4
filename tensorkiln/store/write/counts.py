"""What a plan will take, and what building it took: the figures of a result."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensorkiln.core.wording import left_out_warnings
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.write.plan import (
    CachePlan,
    bad_rows,
    is_committed,
    pending_units,
    read_plan,
    read_receipt,
    receipts,
    skipped_inputs,
)

Counts = dict[str, Any]
"""As `--json` prints them. The count of rows goes by the pipeline's noun."""


def forecast(pipeline: Pipeline, folder: Folder, plan: CachePlan) -> Counts:
    """The counts of what is left to do for this plan."""
    pending = [plan.units[number] for number in pending_units(folder, plan)]
    return {
        **_after_skipping(pipeline, folder, plan),
        **(dict.fromkeys(plan.changes, 0) if is_committed(folder, plan) else plan.changes),
        "encoded": sum(unit.encode_rows for unit in pending),
        "copied": sum(unit.rows - unit.encode_rows for unit in pending),
        "tokens": sum(unit.encode_tokens for unit in pending),
        "shards": len(pending),
        "bytes": sum(unit.bytes for unit in pending),
        "total_shards": len(plan.all_units),
        "version": folder.current(),
        "checked": 0,
        "encode_seconds": 0.0,
    }


def outcome(pipeline: Pipeline, folder: Folder, plan: CachePlan, built: list[int]) -> Counts:
    """The counts of what building these units did, over all ranks."""
    done = list(filter(None, folder.each(partial(read_receipt, folder, plan), built)))
    loaded = [receipt.encoder_loaded_at for receipt in done if receipt.encoder_loaded_at]
    seconds = max(receipt.finished_at for receipt in done) - min(loaded) if loaded else 0.0
    final = stored if (stored := read_plan(folder)) and stored.id == plan.id else plan
    return {
        **_after_skipping(pipeline, folder, final),
        **(final.changes if built else {}),
        "encoded": sum(receipt.encoded for receipt in done),
        "copied": sum(receipt.copied for receipt in done),
        "tokens": sum(receipt.tokens for receipt in done),
        "shards": sum(receipt.file is not None for receipt in done),
        "bytes": sum(plan.units[unit].bytes for unit in built),
        "checked": sum(receipt.checked for receipt in done),
        "version": folder.current(),
        "encode_seconds": round(seconds, 3),
        "encoder": next((receipt.encoder for receipt in done if receipt.encoder), None),
    }


def counting(pipeline: Pipeline, folder: Folder) -> Callable[[], Counts]:
    """What is returned says what was done from now until it is called."""
    earlier, version = read_plan(folder), folder.current()
    before = {(one.unit, one.finished_at) for one in receipts(folder, earlier)} if earlier else ()

    def counts() -> Counts:
        if not (plan := read_plan(folder)):
            return {}
        done = (one for one in receipts(folder, plan) if (one.unit, one.finished_at) not in before)
        changes = plan.changes if version != folder.current() else {}
        built = outcome(pipeline, folder, plan, [one.unit for one in done])
        return forecast(pipeline, folder, plan) | changes | built

    return counts


def skip_warnings(folder: Folder, plan: CachePlan) -> list[str]:
    return left_out_warnings(skipped_inputs(folder, plan))


def _after_skipping(pipeline: Pipeline, folder: Folder, plan: CachePlan) -> Counts:
    """The counts that change when the encoder refuses a row."""
    bad = bad_rows(folder, plan)
    return {
        pipeline.noun: plan.totals.rows - len(bad) + len(plan.bad),
        "skipped": len(plan.skipped) + len(bad),
        **plan.counts,
        "kept": plan.kept(),
        "truncated": plan.totals.truncated,
        **({"no_assistant": plan.totals.no_assistant} if plan.totals.no_assistant else {}),
        "total_tokens": plan.totals.tokens,
        "total_bytes": plan.totals.bytes,
    }
