"""Whether a dataset is up to date, without changing it."""

from collections import Counter

from tensorkiln.core.status import State, Status
from tensorkiln.core.wording import some
from tensorkiln.probes.report.refresh import report_is_fresh
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.write.checks import dataset_checks, warnings_of
from tensorkiln.probes.write.plan import Item, plan
from tensorkiln.probes.write.publish import is_published, require_prompts


def probe_status(name: str, settings: ProbeSettings) -> Status:
    planned = plan(settings)
    require_prompts(planned)
    counts = {"items": len(planned.wanted), **Counter(str(item.state) for item in planned.items)}
    reasons = grouped([item for item in planned.items if item.state != "fresh"])
    reasons += [planned.damage] if planned.damage else []
    reasons += [f"warning: {warning}" for warning in warnings_of(planned)]
    failed = [c.detail for c in dataset_checks(planned.wanted) if c.blocks]
    if failed or "refused" in counts or "absent" in counts:
        return Status("blocked", reasons + failed, "fix these snapshots, or leave them out", counts)
    if all(item.state == "fresh" for item in planned.wanted):
        if not is_published(planned):
            reasons.append("the manifest lists other items or folders")
        elif not report_is_fresh(planned):
            reasons.append("the report is out of date")
        else:
            return Status("fresh", reasons, counts=counts)
    state: State = "stale" if planned.manifest or planned.damage else "missing"
    return Status(state, reasons, f"tensorkiln backfill {name}", counts)


def probe_warnings(settings: ProbeSettings) -> list[str]:
    planned = plan(settings)
    return [*warnings_of(planned), *grouped([i for i in planned.items if i.state == "waiting"])]


def grouped(items: list[Item]) -> list[str]:
    """A line for each family, state and reason."""
    groups: dict[str, dict[int, None]] = {}
    for item in items:
        label = item.state if item.state == "waiting" else f"{item.family} {item.state}"
        label += f" ({item.reason})" if item.reason else ""
        groups.setdefault(label, {})[item.prompt_id] = None
    return [f"{label}: prompt {some(ids, most=10)}" for label, ids in groups.items()]
