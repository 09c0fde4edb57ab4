"""Showing the library's checks, tables and pictures in a Dagster run."""

import base64
import re
from collections.abc import Iterator
from typing import Any

import dagster as dg

from tensorkiln.core.checks import Check

_MAX_TABLE_ROWS = 100

Events = Iterator[Any]
Metadata = dict[str, Any]


def check_fields(check: Check, about: Metadata) -> dict[str, Any]:
    """What Dagster's two classes for a result share. `about` says which partition it is of."""
    figures = {"figure": check.figure, "limit": check.limit}
    metadata = about | {name: rounded(one) for name, one in figures.items() if one is not None}
    if check.offenders:
        metadata["offenders"] = table([{"offender": one} for one in check.offenders])
    lines = [f"{name.capitalize()} {key}." for name, key in about.items()] + [check.detail]
    return {
        "check_name": check.name,
        "passed": check.passed,
        "severity": dg.AssetCheckSeverity["ERROR" if check.blocking else "WARN"],
        "description": plain_markdown(" ".join(lines).strip()) or None,
        "metadata": metadata,
    }


def rounded(figure: float) -> float:
    """To three significant digits. A count stays whole."""
    return float(figure if isinstance(figure, int) else f"{figure:.3g}")


def table(records: list[dict[str, Any]]) -> dg.TableMetadataValue:
    """The first records. The UI shows cells as text, so users' words are safe in them."""
    names = list(records[0]) if records else []
    schema = dg.TableSchema(
        [dg.TableColumn(name, type(records[0][name]).__name__) for name in names]
    )
    return dg.MetadataValue.table(
        [dg.TableRecord(one) for one in records[:_MAX_TABLE_ROWS]], schema
    )


def plain_markdown(text: str) -> str:
    """Markdown that shows exactly this text."""
    return re.sub(r"([\\`*_\[\]<>|#~!&$])", r"\\\1", text)


def picture(png: bytes, title: str) -> dg.MarkdownMetadataValue:
    return dg.MetadataValue.md(
        f"![{title}](data:image/png;base64,{base64.b64encode(png).decode()})"
    )
