"""What is particular to a media cache: its sources, and a contact sheet of its inputs."""

from typing import Any

import dagster as dg
import numpy as np

from tensorkiln.assets.reporting import picture, table
from tensorkiln.assets.sources import Source, encoder_source
from tensorkiln.store.plan import Plan
from tensorkiln.vision.pipeline import media_stamps
from tensorkiln.vision.settings import MediaSettings


def media_sources(name: str, entry: MediaSettings) -> list[Source]:
    files = Source(
        dg.AssetKey([name, "media_files"]),
        "The images and videos, and any tables that list them.",
        {"file"},
        lambda: media_stamps(entry),
    )
    return [files, encoder_source(name, entry)]


def preview(plan: Plan) -> dict[str, Any]:
    from tensorkiln.vision.contact_sheet import TILES, contact_sheet
    from tensorkiln.vision.media import Media

    if not len(plan.rows):
        return {}
    # Spread over all ids: the first few would come from one folder.
    chosen = np.linspace(0, len(plan.rows) - 1, min(TILES, len(plan.rows))).astype(int)
    rows = [
        (row, Media.model_validate_json(row["info"])) for row in plan.rows.take(chosen).to_pylist()
    ]
    sheet = contact_sheet([(row["id"], media.kind, row["source"]) for row, media in rows])
    records = [
        {
            "id": row["id"],
            "kind": media.kind,
            "grid_thw": " x ".join(map(str, media.grid_thw)),
            "tokens": row["length"],
            "shard": row["unit"],
        }
        for row, media in rows
    ]
    return {"contact_sheet": picture(sheet, "Some of the inputs"), "preview": table(records)}
