"""Whether a dataset is up to date, without changing it."""

from collections import Counter

from tensorkiln.core.status import Status
from tensorkiln.core.wording import some
from tensorkiln.probes.checks import dataset_checks
from tensorkiln.probes.plan import Item, plan
from tensorkiln.probes.publish import is_published, require_prompts
from tensorkiln.probes.report import report_is_fresh
from tensorkiln.probes.settings import ProbeSettings


def probe_status(name: str, settings: ProbeSettings) -> Status:
    planned = plan(settings)
    require_prompts(planned)
    counts = {"items": len(planned.wanted), **Counter(str(item.state) for item in planned.items)}
    reasons = grouped([item for item in planned.items if item.state != "fresh"])
    failed = [c.detail for c in dataset_checks(planned.wanted) if c.blocks]
    if failed or "refused" in counts or "absent" in counts:
        return Status(
            "blocked", reasons + failed, "mend these snapshots, or leave them out", counts
        )
    if all(item.state == "fresh" for item in planned.wanted):
        if not is_published(planned):
            reasons.append("the manifest lists other items or folders")
        elif not report_is_fresh(planned):
            reasons.append("the report is out of date")
        else:
            return Status("fresh", reasons, counts=counts)
    return Status(
        "stale" if planned.manifest else "missing", reasons, f"tensorkiln backfill {name}", counts
    )


def grouped(items: list[Item]) -> list[str]:
    """A line for each family, state and reason."""
    groups: dict[str, dict[int, None]] = {}
    for item in items:
        label = item.state if item.state == "waiting" else f"{item.family} {item.state}"
        label += f" ({item.reason})" if item.reason else ""
        groups.setdefault(label, {})[item.prompt_id] = None
    return [f"{label}: prompt {some(ids, most=10)}" for label, ids in groups.items()]
