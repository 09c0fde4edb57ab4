"""What the UI shows about a cache's table, shards and published version."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import dagster as dg
import numpy as np

from tensorkiln.assets import reporting
from tensorkiln.assets.reporting import Metadata
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import KilnError
from tensorkiln.core.wording import counted, readable_bytes
from tensorkiln.store.format.catalogue import Catalogue
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.pipeline import Pipeline, Summary
from tensorkiln.store.write.counts import forecast
from tensorkiln.store.write.inventory import Inventory, ShardFacts
from tensorkiln.store.write.plan import (
    CachePlan,
    planned_rows,
    read_receipt,
    receipts,
    skipped_inputs,
)

StoredShards = dict[int, tuple[str, ShardFacts] | None]
_ROWS_SHOWN = 20_000
"""The histogram and the preview are of the first ids, so that they cost the same at any size."""
_HISTOGRAM_BARS = 12
_HISTOGRAM_WIDTH = 40


def table(pipeline: Pipeline, folder: Folder, plan: CachePlan) -> Metadata:
    rows = list(islice(planned_rows(folder, plan), _ROWS_SHOWN))
    preview = pipeline.preview(rows)
    sheet = preview.contact_sheet
    counts = forecast(pipeline, folder, plan)
    shown = (pipeline.noun, "added", "changed", "removed", "truncated", "skipped", *plan.counts)
    return {
        "dagster/row_count": plan.totals.rows,
        **{name: counts[name] for name in shown},
        "tokens": counts["total_tokens"],
        "to_encode": counts["encoded"],
        "shards_to_build": counts["shards"],
        "bytes_to_write": counts["bytes"],
        "recipe": dg.MetadataValue.json(plan.spec.identity),
        "lengths": _histogram(np.array([row.length for row in rows])),
        **({"contact_sheet": reporting.picture(sheet, "Some of the inputs")} if sheet else {}),
        "preview": reporting.table(preview.rows),
        **(groups(pipeline.summarise(planned_rows(folder, plan))) if pipeline.summarise else {}),
    }


def groups(summary: Summary) -> Metadata:
    counts = [int(str(list(record.values())[1])) for record in summary.table]
    records = [
        one | {"share": _bar(n, counts)} for one, n in zip(summary.table, counts, strict=True)
    ]
    said = dg.MetadataValue.text(" ".join(summary.sentences))
    return {summary.title: reporting.table(records), "summary": said}


def _decoded(pipeline: Pipeline, folder: Folder, catalogue: Catalogue) -> Metadata:
    """The cache is published by now, so a sheet that cannot be made fails nothing."""
    if not (pipeline.show_decoded and len(catalogue)):
        return {}
    rows = list(islice(catalogue.rows(), _ROWS_SHOWN))
    try:
        sheet = pipeline.show_decoded(folder.root, catalogue.spec.setup, rows)
    except (KilnError, ImportError) as error:
        return {"decoded": dg.MetadataValue.text(f"Not shown: {error}")}
    return {"decoded": reporting.picture(sheet, "Sources beside their decoded latents")}


def _bar(count: int, counts: Iterable[int]) -> str:
    return "█" * int(np.ceil(_HISTOGRAM_WIDTH * count / max(counts)))


def stored_shards(folder: Folder, plan: CachePlan, units: Iterable[int]) -> StoredShards:
    """Each unit's shard: None where all its rows were refused."""
    inventory = Inventory(folder, rows=False)
    sound = {
        one.unit: (name, one) for name, one in inventory.shards.items() if inventory.is_sound(name)
    }
    return {unit: sound.get(unit) for unit in sorted(set(plan.all_units) & set(units))}


def shards(folder: Folder, plan: CachePlan, stored: StoredShards) -> dict[int, Metadata]:
    described = {}
    for number, found in stored.items():
        receipt = read_receipt(folder, plan, number)
        metadata: Metadata = {"dagster/row_count": 0, "tokens": 0}
        if found:
            name, shard = found
            metadata = {"dagster/row_count": shard.rows, "tokens": shard.tokens}
            metadata |= {
                "path": dg.MetadataValue.path(str(folder.root / name)),
                "bytes": shard.file_bytes,
            }
            if shard.check:
                metadata["error_against_plain_pass"] = reporting.rounded(shard.check["figure"])
        if receipt:
            metadata |= {"encoded": receipt.encoded, "copied": receipt.copied}
        if receipt and receipt.encoded:
            metadata["rows_per_second"] = round(receipt.encoded / receipt.seconds, 1)
            metadata["encoder"] = dg.MetadataValue.json(receipt.encoder)
        described[number] = metadata
    return described


def cache(
    pipeline: Pipeline, folder: Folder, plan: CachePlan, catalogue: Catalogue, *, new: bool
) -> Metadata:
    """With what the plan took, if it is this step that published it."""
    done = [receipt for receipt in receipts(folder, plan) if new and receipt.encoded]
    encoded, size = sum(receipt.encoded for receipt in done), sum(catalogue.files.values())
    metadata: Metadata = {
        "dagster/row_count": len(catalogue),
        "path": dg.MetadataValue.path(str(folder.root)),
        "version": catalogue.version,
        **{how: count * new for how, count in plan.changes.items()},
        "encoded": encoded,
        "tokens": catalogue.totals.tokens,
        "shards": len(catalogue.files),
        "bytes": size,
        "size": readable_bytes(size),
        "recipe": dg.MetadataValue.json(plan.spec.identity),
        "model": dg.MetadataValue.json(plan.spec.setup["model"]),
        **_decoded(pipeline, folder, catalogue),
    }
    if done:
        # Ranks work side by side, and each has its own time of loading.
        ranks = len({receipt.encoder_loaded_at for receipt in done})
        seconds = sum(receipt.seconds for receipt in done)
        metadata[f"{pipeline.noun}_per_second_per_rank"] = round(encoded / seconds, 1)
        metadata["model_loads"] = ranks
    return metadata


def agreement(stored: StoredShards) -> Check:
    """The sampled row that came closest to its limit, as the shards themselves record it."""
    checks = [Check(**one.check) for _, one in filter(None, stored.values()) if one.check]
    if not checks:
        detail = (
            f"Not checked: no row of {counted(len(stored), 'shards')} was compared. A shard has no "
            "sample if its rows were copied, if the plain forward pass itself made them, or if it "
            "fell between two samples."
        )
        return Check("agrees_with_plain_pass", False, detail, blocking=False)
    worst = max(checks, key=lambda check: (check.figure or 0) / (check.limit or 1))
    detail = (
        f"One row was compared in {len(checks):,} of {counted(len(stored), 'shards')}, and none in "
        f"the rest. The figure is the largest relative error of a token: {worst.detail}."
    )
    return Check("agrees_with_plain_pass", worst.passed, detail, worst.figure, worst.limit)


def cache_checks(folder: Folder, plan: CachePlan, catalogue: Catalogue) -> list[Check]:
    """Publishing refuses a missing id, and that failure is reported as this check too."""
    skipped = skipped_inputs(folder, plan)
    return [
        Check("every_id_present", True, f"All {len(catalogue):,} ids are stored."),
        agreement(stored_shards(folder, plan, plan.all_units)),
        Check.of_offenders("no_rows_skipped", skipped, blocking=False),
    ]


def _histogram(lengths: np.ndarray[Any, Any]) -> dg.TableMetadataValue:
    if not len(lengths):  # every input was refused
        return reporting.table([])
    shortest = int(lengths.min())
    step = (int(lengths.max()) - shortest) // _HISTOGRAM_BARS + 1
    counts = np.bincount((lengths - shortest) // step)
    return reporting.table(
        [
            {
                "tokens": f"{shortest + bar * step} to {shortest + (bar + 1) * step - 1}",
                "rows": int(count),
                "share": _bar(count, counts),
            }
            for bar, count in enumerate(counts)
        ]
    )
