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


def check_results(context: dg.AssetExecutionContext, checks: list[Check]) -> Events:
    """A result for each of these checks that the running asset declares."""
    by_name = {check.name: check for check in checks}
    for key in context.selected_asset_check_keys:
        if check := by_name.get(key.name):
            figures = {"figure": check.figure, "limit": check.limit}
            metadata: dict[str, Any] = {k: float(v) for k, v in figures.items() if v is not None}
            if check.offenders:
                metadata["offenders"] = table([{"offender": one} for one in check.offenders])
            yield dg.AssetCheckResult(
                asset_key=key.asset_key,
                check_name=key.name,
                passed=check.passed,
                severity=dg.AssetCheckSeverity.ERROR
                if check.blocking
                else dg.AssetCheckSeverity.WARN,
                description=plain_markdown(check.detail) or None,
                metadata=metadata,
            )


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
