"""What the UI shows of a prompt cache's plan."""

from collections.abc import Sequence
from pathlib import Path

from tensorkiln.store.format.rows import Row
from tensorkiln.store.pipeline import Preview

_ROWS = 10
_CHARACTERS = 200


def preview_prompts(rows: Sequence[Row]) -> Preview:
    return Preview(
        [
            {
                "id": row.id,
                "prompt": row.source[:_CHARACTERS],
                "tokens": row.length,
                "shard": row.unit,
                "file": Path(row.origin or "").name,
            }
            for row in rows[:_ROWS]
        ]
    )
