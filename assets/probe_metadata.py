"""What the UI shows for a probe dataset's assets."""

from collections import Counter

import dagster as dg

from tensorkiln.assets.reporting import Metadata, picture, rounded, table
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.wording import readable_bytes
from tensorkiln.probes.read.manifest import (
    MANIFEST,
    PLOT,
    REPORT_FOLDER,
    SUMMARY,
    item_path,
    shapes_of,
)
from tensorkiln.probes.write.plan import Item, ProbePlan


def content_version(items: list[Item]) -> dg.DataVersion:
    return dg.DataVersion(digest_json([item.record["checksum"] for item in items]))


def version(plan: ProbePlan) -> str:
    return digest_json(plan.manifest)


def snapshot_table(plan: ProbePlan) -> Metadata:
    rows = [
        {"item": item.name, "state": item.state, "reason": item.reason}
        for item in plan.items
        if item.state != "fresh"
    ]
    counts = Counter(str(item.state) for item in plan.items)
    return {"dagster/row_count": len(plan.wanted), **counts} | (
        {"not_fresh": table(rows)} if rows else {}
    )


def item(plan: ProbePlan, item: Item) -> Metadata:
    path = item_path(plan.settings.output_root, item.family, item.prompt_id)
    return {
        "path": dg.MetadataValue.path(path),
        "snapshot": dg.MetadataValue.path(item.sources[0]),
        "prompt": item.record["prompt"],
        "shape": " x ".join(map(str, item.record["shape"])),
        "roles": ", ".join(shapes_of(item.record)),
        "size": readable_bytes(item.record["bytes"]),
    }


def manifest(plan: ProbePlan) -> Metadata:
    root = plan.settings.output_root
    return {
        "path": dg.MetadataValue.path(root / MANIFEST),
        "dagster/row_count": len(plan.wanted),
        "prompts": len({item.prompt_id for item in plan.wanted}),
        "prompts_waiting": len({item.prompt_id for item in plan.items if item.state == "waiting"}),
        "size": readable_bytes(sum(item.record["bytes"] for item in plan.wanted)),
        "read_it_with": f"tensorkiln.ProbeDataset({str(root)!r})",
    }


def report(plan: ProbePlan) -> Metadata:
    import pyarrow.parquet as pq

    folder = plan.settings.output_root / REPORT_FOLDER
    rows = [
        {name: rounded(one) if isinstance(one, float) else one for name, one in row.items()}
        for row in pq.ParquetFile(folder / SUMMARY).read().to_pylist()
    ]
    return {
        "path": dg.MetadataValue.path(folder),
        "plots": picture((folder / PLOT).read_bytes(), "Feature norms and cosines"),
        "summary": table(rows),
    }
