"""What the UI shows of a media cache's plan."""

import numpy as np
import pyarrow as pa

from tensorkiln.store.pipeline import Preview


def preview_media(rows: pa.Table) -> Preview:
    from tensorkiln.vision.contact_sheet import TILES, contact_sheet
    from tensorkiln.vision.media import Media

    if not len(rows):
        return Preview([])
    # Spread over all ids: the first few would come from one folder.
    chosen = np.linspace(0, len(rows) - 1, min(TILES, len(rows))).astype(int)
    shown = [(row, Media.model_validate_json(row["info"])) for row in rows.take(chosen).to_pylist()]
    records = [
        {
            "id": row["id"],
            "kind": media.kind,
            "grid_thw": " x ".join(map(str, media.grid_thw)),
            "tokens": row["length"],
            "shard": row["unit"],
        }
        for row, media in shown
    ]
    tiles = [(row["id"], media.kind, row["source"]) for row, media in shown]
    return Preview(records, contact_sheet(tiles))
