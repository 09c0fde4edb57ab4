"""What a plan will take, and what building it took: the figures of a result."""

import pyarrow.compute as pc

from tensorkiln.core.records import Json
from tensorkiln.store.folder import Folder
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.plan import Plan, pending_units, read_receipt, refused_rows
from tensorkiln.store.publish import skipped_rows


def forecast(pipeline: Pipeline, folder: Folder, plan: Plan) -> Json:
    """The counts of what is left to do for this plan."""
    head = folder.record("head")
    pending = [plan.units[number] for number in pending_units(folder, plan)]
    truncated = pc.sum(pc.match_substring(plan.rows["info"], '"truncated"')).as_py()
    return {
        pipeline.noun: len(plan.rows) - len(refused_rows(folder, plan)),
        **(dict.fromkeys(plan.changes, 0) if head.get("plan") == plan.id else plan.changes),
        "encoded": sum(unit.encode_rows for unit in pending),
        "copied": sum(unit.rows - unit.encode_rows for unit in pending),
        "tokens": sum(unit.encode_tokens for unit in pending),
        "shards": len(pending),
        "bytes": sum(unit.bytes for unit in pending),
        "truncated": truncated or 0,
        "skipped": len(skipped_rows(folder, plan)),
        **plan.counts,
        "total_tokens": sum(unit.tokens for unit in plan.units.values()),
        "total_shards": len(plan.units),
        "total_bytes": sum(unit.bytes for unit in plan.units.values()),
        "version": head.get("version"),
        "encode_seconds": 0.0,
    }


def outcome(pipeline: Pipeline, folder: Folder, plan: Plan, built: list[int]) -> Json:
    """The counts of what building these units did, over all ranks."""
    done = [receipt for unit in built if (receipt := read_receipt(folder, plan, unit))]
    loaded = [receipt.encoder_loaded_at for receipt in done if receipt.encoder_loaded_at]
    seconds = max(receipt.finished_at for receipt in done) - min(loaded) if loaded else 0.0
    return {
        pipeline.noun: len(plan.rows) - len(refused_rows(folder, plan)),
        "encoded": sum(receipt.encoded for receipt in done),
        "copied": sum(receipt.copied for receipt in done),
        "tokens": sum(receipt.tokens for receipt in done),
        "shards": sum(receipt.file is not None for receipt in done),
        "skipped": len(skipped_rows(folder, plan)),
        "version": folder.record("head").get("version"),
        "encode_seconds": round(seconds, 3),
        "encoder": next((receipt.encoder for receipt in done if receipt.encoder), None),
    }
