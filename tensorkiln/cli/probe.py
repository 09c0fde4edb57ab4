import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
from pydantic import Field, model_validator

from tensorkiln.cli.shared.output import FLAGS, OUT, DryRunFlag, JsonFlag, show
from tensorkiln.core.files.paths import require_writable
from tensorkiln.core.progress import log
from tensorkiln.core.wording import counted
from tensorkiln.probes.read.manifest import REPORT_FOLDER
from tensorkiln.probes.settings import ProbeSettings, SnapshotFamily
from tensorkiln.probes.status import grouped
from tensorkiln.probes.update import update
from tensorkiln.probes.write.checks import (
    BadItemsError,
    dataset_checks,
    item_checks,
    require_good,
    warnings_of,
)
from tensorkiln.probes.write.plan import ProbePlan, plan
from tensorkiln.probes.write.publish import is_published, require_prompts
from tensorkiln.storage.published import send


class _ProbeFlags(ProbeSettings):
    output_root: Annotated[Path, OUT]
    """The dataset's folder."""
    max_prompts: Annotated[int | Literal["all"], Parameter(show_default=False)] = 10
    """N requires prompts 0 to N-1 of every family; `all` takes those that every family has.
    Default: `all` with --recorded, and otherwise 10."""
    families: Annotated[dict[str, SnapshotFamily], Parameter(parse=False)] = Field(
        default_factory=dict
    )

    @model_validator(mode="before")
    @classmethod
    def _all_that_was_recorded(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("recorded"):
            return {"max_prompts": "all"} | given
        return given


def probe(
    *,
    settings: Annotated[_ProbeFlags, FLAGS],
    gpu: Annotated[list[str] | None, Parameter(help="Not used: no model runs.")] = None,
    dry_run: DryRunFlag = False,
    json: JsonFlag = False,
) -> int:
    """Normalise hidden-state snapshots into a probe dataset."""
    if gpu is not None:
        log.warning("--gpu is not used: this command runs no model.")
    if dry_run:
        return _show_plan(plan(settings), as_json=json)
    outcome = update(settings)
    _warn(outcome.plan)
    result = _summary(outcome.plan) | {
        "built": [item.name for item in outcome.built],
        "removed": outcome.removed,
        "published": outcome.published,
        "report": settings.output_root / REPORT_FOLDER,
        "checks": [asdict(check) for check in outcome.checks],
        **send(settings.output_root),
    }
    total, built = len(outcome.plan.wanted), len(outcome.built)
    lines = [
        f"{settings.output_root}: {counted(total, 'items')} "
        f"({built:,} built, {total - built:,} reused, {len(outcome.removed):,} removed).",
        *grouped([item for item in outcome.plan.items if item.state == "waiting"]),
        f"Report: {result['report']}",
    ]
    show(result, "\n".join(lines), as_json=json)
    return 0


def _show_plan(planned: ProbePlan, *, as_json: bool) -> int:
    require_prompts(planned)
    require_good(item_checks([item for item in planned.items if item.state == "absent"]))
    if not is_published(planned):
        require_writable(planned.settings.output_root)
    _warn(planned)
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
    lines = [headline, *grouped(planned.items), *filter(None, [planned.damage])]
    try:
        require_good(item_checks(planned.wanted) + dataset_checks(planned.wanted))
    except BadItemsError as error:  # the plan is still worth having: it says which items
        print(f"error: {error}", file=sys.stderr)
        show(result | {"error": str(error)}, "\n".join(lines[1:]), as_json=as_json)
        return error.exit_status
    show(result, "\n".join(lines), as_json=as_json)
    return 0


def _warn(planned: ProbePlan) -> None:
    for warning in warnings_of(planned):
        log.warning("%s", warning)


def _summary(planned: ProbePlan) -> dict[str, object]:
    return {
        "output_root": planned.settings.output_root,
        "prompt_ids": sorted({item.prompt_id for item in planned.wanted}),
        "waiting": sorted({item.prompt_id for item in planned.items if item.state == "waiting"}),
        "items": [
            {"family": i.family, "prompt_id": i.prompt_id, "state": i.state, "reason": i.reason}
            for i in planned.items
        ],
    }
