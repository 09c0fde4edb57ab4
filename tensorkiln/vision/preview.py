"""What the UI shows of a plan's pictures."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorkiln.store.format.rows import Row
from tensorkiln.store.pipeline import Preview

if TYPE_CHECKING:
    from PIL import Image

_SHOWN = ("kind", "grid_thw", "source_size", "bucket")


def spread(count: int, most: int) -> list[int]:
    """Positions from the first to the last: the first few ids would come from one folder."""
    shown = min(most, count)
    return [at * (count - 1) // max(1, shown - 1) for at in range(shown)]


def preview_media(rows: Sequence[Row]) -> Preview:
    from tensorkiln.media.contact_sheet import TILES, contact_sheet

    records: list[dict[str, object]] = []
    tiles = []
    for row in map(rows.__getitem__, spread(len(rows), TILES)):
        info = json.loads(row.info or "{}")
        facts = {name: _in_words(info[name]) for name in _SHOWN if name in info}
        records.append({"id": row.id, **facts, "tokens": row.length, "shard": row.unit})
        tiles.append((row.id, tile_of(row.source)))
    return Preview(records, contact_sheet(tiles) if tiles else None)


def tile_of(source: str) -> "Image.Image | None":
    from tensorkiln.media.contact_sheet import thumbnail
    from tensorkiln.media.errors import UnreadableError
    from tensorkiln.sources.media.location import content_of

    try:
        return thumbnail(content_of(source))
    except UnreadableError:
        return None


def _in_words(fact: object) -> str:
    return " x ".join(map(str, fact)) if isinstance(fact, list) else str(fact)
