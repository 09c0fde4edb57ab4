"""What the UI shows about a cache's table, shards and published version."""

from collections.abc import Iterable
from typing import Any

import dagster as dg
import numpy as np
import xxhash

from tensorkiln.assets import reporting
from tensorkiln.assets.reporting import Metadata
from tensorkiln.core.checks import Check
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.records import Json
from tensorkiln.core.wording import counted, readable_bytes
from tensorkiln.embedders import Embedder
from tensorkiln.store.catalogue import Catalogue
from tensorkiln.store.counts import forecast
from tensorkiln.store.folder import Folder
from tensorkiln.store.inventory import take_inventory
from tensorkiln.store.pipeline import Pipeline
from tensorkiln.store.plan import Plan, read_receipt, receipts
from tensorkiln.store.publish import skipped_rows
from tensorkiln.store.rows import numbers, values

_HISTOGRAM_BARS = 12
_HISTOGRAM_WIDTH = 40


def data_version(plan: Plan) -> dg.DataVersion:
    """Of the content, so that a touched file changes nothing."""
    digest = xxhash.xxh3_64(digest_json(plan.identity).encode())
    for id, key in zip(values(plan.rows["id"]), values(plan.rows["key"]), strict=True):
        digest.update(f"{key}{len(id)}:{id}".encode())
    return dg.DataVersion(digest.hexdigest())


def table(embedder: Embedder, folder: Folder, plan: Plan) -> Metadata:
    pipeline, preview = embedder.pipeline, embedder.preview(plan.rows)
    sheet = preview.contact_sheet
    counts = forecast(pipeline, folder, plan)
    shown = (pipeline.noun, "added", "changed", "removed", "truncated", "skipped", *plan.counts)
    return {
        "dagster/row_count": len(plan.rows),
        **{name: counts[name] for name in shown},
        "tokens": counts["total_tokens"],
        "to_encode": counts["encoded"],
        "shards_to_build": counts["shards"],
        "bytes_to_write": counts["bytes"],
        "recipe": dg.MetadataValue.json(plan.identity),
        "lengths": _histogram(numbers(plan.rows["length"])),
        **({"contact_sheet": reporting.picture(sheet, "Some of the inputs")} if sheet else {}),
        "preview": reporting.table(preview.rows),
    }


def stored_shards(folder: Folder, plan: Plan, units: Iterable[int]) -> dict[int, Json]:
    """What the inventory says of each unit's shard: nothing where all its rows were refused."""
    inventory = take_inventory(folder, save=False)
    sound = {
        shard["unit"]: shard | {"name": name}
        for name, shard in inventory.shards.items()
        if name not in inventory.damaged
    }
    return {unit: sound.get(unit, {}) for unit in sorted(plan.units.keys() & set(units))}


def shards(folder: Folder, plan: Plan, stored: dict[int, Json]) -> dict[int, Metadata]:
    described = {}
    for number, shard in stored.items():
        unit, receipt = plan.units[number], read_receipt(folder, plan, number)
        metadata: Metadata = {"dagster/row_count": unit.rows, "tokens": unit.tokens}
        if shard:
            metadata |= {"path": dg.MetadataValue.path(folder.root / shard["name"])}
            metadata |= {"bytes": shard["bytes"]}
            if shard["check"]:
                metadata["error_against_plain_pass"] = shard["check"]["figure"]
        if receipt:
            metadata |= {"encoded": receipt.encoded, "copied": receipt.copied}
        if receipt and receipt.encoded:
            metadata["rows_per_second"] = round(receipt.encoded / receipt.seconds, 1)
            metadata["encoder"] = dg.MetadataValue.json(receipt.encoder)
        described[number] = metadata
    return described


def cache(pipeline: Pipeline, folder: Folder, plan: Plan, catalogue: Catalogue) -> Metadata:
    done = [receipt for receipt in receipts(folder, plan) if receipt.encoded]
    encoded, size = sum(receipt.encoded for receipt in done), sum(catalogue.files.values())
    metadata: Metadata = {
        "dagster/row_count": len(catalogue.rows),
        "path": dg.MetadataValue.path(folder.root),
        "version": catalogue.version,
        **plan.changes,
        "encoded": encoded,
        "tokens": int(numbers(catalogue.rows["length"]).sum()),
        "shards": len(catalogue.files),
        "bytes": size,
        "size": readable_bytes(size),
        "recipe": dg.MetadataValue.json(plan.identity),
        "model": dg.MetadataValue.json(plan.job["model"]),
    }
    if done:
        # Ranks work side by side, and each has its own time of loading.
        ranks = len({receipt.encoder_loaded_at for receipt in done})
        seconds = sum(receipt.seconds for receipt in done)
        metadata[f"{pipeline.noun}_per_second_per_rank"] = round(encoded / seconds, 1)
        metadata["model_loads"] = ranks
    return metadata


def agreement(stored: dict[int, Json]) -> Check:
    """The sampled row that came closest to its limit, as the shards themselves record it."""
    checks = [Check(**shard["check"]) for shard in stored.values() if shard.get("check")]
    if not checks:
        detail = (
            "None of these shards has a sampled row: they were copied, or fell between samples."
        )
        return Check("agrees_with_plain_pass", True, detail)
    worst = max(checks, key=lambda check: (check.figure or 0) / (check.limit or 1))
    detail = (
        f"The largest relative error of a token in {counted(len(checks), 'sampled rows')}: "
        f"{worst.detail}."
    )
    return Check("agrees_with_plain_pass", worst.passed, detail, worst.figure, worst.limit)


def cache_checks(folder: Folder, plan: Plan, catalogue: Catalogue) -> list[Check]:
    """Publishing refuses a missing id, and that failure is reported as this check too."""
    skipped = skipped_rows(folder, plan)
    return [
        Check("every_id_present", True, f"All {len(catalogue.rows):,} ids are stored."),
        agreement(stored_shards(folder, plan, plan.units)),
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
                "share": "█" * int(np.ceil(_HISTOGRAM_WIDTH * count / counts.max())),
            }
            for bar, count in enumerate(counts)
        ]
    )
