"""What the UI shows for a probe dataset's assets."""

from collections import Counter

import dagster as dg

from tensorkiln.assets.reporting import Metadata, picture, table
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.wording import readable_bytes
from tensorkiln.probes.manifest import MANIFEST, REPORT_FOLDER, item_path
from tensorkiln.probes.plan import Item, Plan, fingerprints
from tensorkiln.probes.report import PLOT, SUMMARY


def content_version(plan: Plan) -> dg.DataVersion:
    """Of the snapshots and the settings. Touching a file does not change it."""
    wanted = {
        item.name: fingerprints(plan.settings, item.family, map(plan.digests.of, item.sources))
        for item in plan.wanted
    }
    return dg.DataVersion(digest_json(wanted))


def manifest_version(plan: Plan) -> str:
    return digest_json(plan.manifest)


def snapshot_table(plan: Plan) -> Metadata:
    rows = [
        {"item": item.name, "state": item.state, "reason": item.reason}
        for item in plan.items
        if item.state != "fresh"
    ]
    counts = Counter(str(item.state) for item in plan.items)
    return {"dagster/row_count": len(plan.wanted), **counts} | (
        {"not_fresh": table(rows)} if rows else {}
    )


def item(plan: Plan, item: Item) -> Metadata:
    path = item_path(plan.settings.output_root, item.family, item.prompt_id)
    return {
        "path": dg.MetadataValue.path(path),
        "snapshot": dg.MetadataValue.path(item.sources[0]),
        "prompt": item.record["prompt"],
        "shape": " x ".join(map(str, item.record["shape"])),
        "size": readable_bytes(item.record["bytes"]),
    }


def manifest(plan: Plan) -> Metadata:
    root = plan.settings.output_root
    return {
        "path": dg.MetadataValue.path(root / MANIFEST),
        "version": manifest_version(plan),
        "dagster/row_count": len(plan.wanted),
        "prompts": len({item.prompt_id for item in plan.wanted}),
        "prompts_waiting": len({item.prompt_id for item in plan.items if item.state == "waiting"}),
        "size": readable_bytes(sum(item.record["bytes"] for item in plan.wanted)),
        "read_it_with": f"tensorkiln.ProbeDataset({str(root)!r})",
    }


def report(plan: Plan) -> Metadata:
    import pyarrow.parquet as pq

    folder = plan.settings.output_root / REPORT_FOLDER
    rows = [
        {name: round(one, 4) if isinstance(one, float) else one for name, one in row.items()}
        for row in pq.ParquetFile(folder / SUMMARY).read().to_pylist()
    ]
    return {
        "path": dg.MetadataValue.path(folder),
        "version": manifest_version(plan),
        "plots": picture((folder / PLOT).read_bytes(), "Feature norms and cosines"),
        "summary": table(rows),
    }
