"""What the UI shows of a prompt cache's plan."""

from pathlib import Path

import pyarrow as pa

from tensorkiln.store.pipeline import Preview

_ROWS = 10
_CHARACTERS = 200


def preview_prompts(rows: pa.Table) -> Preview:
    return Preview(
        [
            {
                "id": row["id"],
                "prompt": row["source"][:_CHARACTERS],
                "tokens": row["length"],
                "shard": row["unit"],
                "file": Path(row["origin"] or "").name,
            }
            for row in rows.slice(0, _ROWS).to_pylist()
        ]
    )
