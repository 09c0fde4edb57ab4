"""What is particular to a prompt cache: its sources, and a preview of its table."""

from pathlib import Path
from typing import Any

import dagster as dg

from tensorkiln.assets.reporting import table
from tensorkiln.assets.sources import Source, encoder_source, stamps_of
from tensorkiln.prompts.settings import prompt_files
from tensorkiln.store.plan import Plan
from tensorkiln.text.settings import EmbedSettings

_PREVIEW_ROWS = 10
_PREVIEW_CHARACTERS = 200


def prompt_sources(name: str, entry: EmbedSettings) -> list[Source]:
    files = Source(
        dg.AssetKey([name, "prompt_files"]),
        "The files that hold the prompts.",
        {"file"},
        lambda: stamps_of(prompt_files(entry)),
    )
    return [files, encoder_source(name, entry)]


def preview(plan: Plan) -> dict[str, Any]:
    rows = [
        {
            "id": row["id"],
            "prompt": row["source"][:_PREVIEW_CHARACTERS],
            "tokens": row["length"],
            "shard": row["unit"],
            "file": Path(row["origin"] or "").name,
        }
        for row in plan.rows.slice(0, _PREVIEW_ROWS).to_pylist()
    ]
    return {"preview": table(rows)}
