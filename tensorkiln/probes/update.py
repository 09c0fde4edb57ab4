"""The whole pipeline: plan, build, check, publish, report."""

from dataclasses import dataclass

from tensorkiln.core.checks import Check
from tensorkiln.probes.checks import dataset_checks, item_checks
from tensorkiln.probes.plan import Item, Plan, writing
from tensorkiln.probes.publish import publish
from tensorkiln.probes.report import report
from tensorkiln.probes.settings import ProbeSettings


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    built: list[Item]
    removed: list[str]
    published: bool
    checks: list[Check]


def build_needed(plan: Plan, items: list[Item]) -> list[Item]:
    """Build those of the items that need it, importing torch only then."""
    needed = [item for item in items if item.needs_build]
    if needed:
        from tensorkiln.probes.build import build

        build(plan, needed)
    return needed


def update(settings: ProbeSettings) -> Outcome:
    with writing(settings) as plan:
        built, removed = build_needed(plan, plan.wanted), plan.removed
        published = publish(plan)
        report(plan)
    return Outcome(
        plan, built, removed, published, item_checks(plan.wanted) + dataset_checks(plan.wanted)
    )
