"""The whole pipeline: plan, build, check, publish, report."""

from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.core.checks import Check
from tensorkiln.probes.report.refresh import report
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.write.checks import dataset_checks, item_checks
from tensorkiln.probes.write.plan import Item, ProbePlan, writing
from tensorkiln.probes.write.publish import publish


@dataclass(frozen=True)
class ProbeResult:
    plan: ProbePlan
    built: list[Item]
    removed: list[str]
    published: bool
    checks: list[Check]


def build_needed(plan: ProbePlan, items: list[Item]) -> Iterator[Item]:
    """Build those of the items that need it, importing torch only then."""
    if needed := [item for item in items if item.needs_build]:
        from tensorkiln.probes.write.build import build

        yield from build(plan, needed)


def update(settings: ProbeSettings) -> ProbeResult:
    with writing(settings) as plan:
        built, removed = [item for item in plan.wanted if item.needs_build], plan.removed
        list(build_needed(plan, built))
        published = publish(plan)
        report(plan)
    return ProbeResult(
        plan, built, removed, published, item_checks(plan.wanted) + dataset_checks(plan.wanted)
    )
