from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
from pydantic import Field

from tensorkiln.cli.output import FLAGS, OUT, DryRunFlag, JsonFlag, show
from tensorkiln.core.progress import log
from tensorkiln.core.wording import counted
from tensorkiln.probes.checks import item_checks, require_good
from tensorkiln.probes.manifest import REPORT_FOLDER
from tensorkiln.probes.plan import Plan, plan
from tensorkiln.probes.publish import is_published, require_prompts
from tensorkiln.probes.settings import Family, ProbeSettings
from tensorkiln.probes.status import grouped
from tensorkiln.probes.update import update


class _ProbeFlags(ProbeSettings):
    output_root: Annotated[Path, OUT]
    """The dataset's folder."""
    max_prompts: int | Literal["all"] = 10
    """N requires prompts 0 to N-1 of every family; `all` takes those that every family has."""
    families: Annotated[dict[str, Family], Parameter(parse=False)] = Field(default_factory=dict)


def probe(
    *,
    settings: Annotated[_ProbeFlags, FLAGS],
    gpu: Annotated[list[str] | None, Parameter(help="Accepted, and has no effect.")] = None,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> None:
    """Normalise hidden-state snapshots into a probe dataset."""
    if dry_run:
        _show_plan(plan(settings), as_json=json)
        return
    outcome = update(settings)
    for check in outcome.checks:
        if not check.passed:
            for line in check.detail.split("\n"):
                log.warning("%s", line)
    result = _summary(outcome.plan) | {
        "built": [item.name for item in outcome.built],
        "removed": outcome.removed,
        "published": outcome.published,
        "report": settings.output_root / REPORT_FOLDER,
        "checks": [asdict(check) for check in outcome.checks],
    }
    total, built = len(outcome.plan.wanted), len(outcome.built)
    lines = [
        f"{settings.output_root}: {counted(total, 'items')} "
        f"({built:,} built, {total - built:,} reused, {len(outcome.removed):,} removed).",
        *grouped([item for item in outcome.plan.items if item.state == "waiting"]),
        f"Report: {result['report']}",
    ]
    show(result, "\n".join(lines), as_json=json)


def _show_plan(planned: Plan, *, as_json: bool) -> None:
    require_prompts(planned)
    require_good(item_checks([item for item in planned.items if item.state == "absent"]))
    to_build = [item.name for item in planned.items if item.needs_build]
    result = _summary(planned) | {
        "to_build": to_build,
        "removed": planned.removed,
        "up_to_date": is_published(planned),
    }
    headline = (
        f"Would build {len(to_build):,} of {counted(len(planned.wanted), 'items')}, "
        f"and remove {len(planned.removed):,}."
    )
    show(result, "\n".join([headline, *grouped(planned.items)]), as_json=as_json)


def _summary(planned: Plan) -> dict[str, object]:
    return {
        "output_root": planned.settings.output_root,
        "prompt_ids": sorted({item.prompt_id for item in planned.wanted}),
        "waiting": sorted({item.prompt_id for item in planned.items if item.state == "waiting"}),
        "items": [
            {"family": i.family, "prompt_id": i.prompt_id, "state": i.state, "reason": i.reason}
            for i in planned.items
        ],
    }
