"""The sensor of a pipeline: when its sources have changed and gone quiet, plan, then build.

What has run is read from Dagster's own history. The cursor only times the quiet.
"""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import dagster as dg

from tensorkiln.assets.group import Group
from tensorkiln.assets.instance import VERSION_TAG, observed_versions
from tensorkiln.assets.runs import PIPELINE_TAG, PLAN_TAG, SEEN_TAG, SENSOR_TAG, Run
from tensorkiln.assets.sources import Observation
from tensorkiln.core.background import result_within
from tensorkiln.core.fingerprint import digest_json
from tensorkiln.core.formats import require_known_format
from tensorkiln.resources import lease

_FORMAT = 2
_MAX_ATTEMPTS = 3
_LOOK_SECONDS = 30  # Dagster gives a tick 60
_QUIET_SPELLS = 3
"""After so many `quiet_seconds` with no quiet, the files that are quiet are taken."""
_Status = dg.DagsterRunStatus
_UNFINISHED = [_Status.QUEUED, _Status.STARTING, _Status.STARTED, _Status.CANCELING]
_ENDED_BADLY = [_Status.FAILURE, _Status.NOT_STARTED]  # a daemon may die before it submits a run


@dataclass
class Cursor:
    format: int = _FORMAT
    seen: str = ""
    seen_at: float = 0.0
    behind_since: float | None = None
    taken: str = ""
    """The version of the quiet files when the last plan was asked for."""


def sources_sensor(group: Group[Any], jobs: list[Any]) -> dg.SensorDefinition:
    settings = group.project.settings.sensors

    @dg.sensor(
        name=f"{group.name}_sensor",
        description="Plans and builds when the sources have changed and are quiet again.",
        jobs=jobs,
        minimum_interval_seconds=settings.interval_seconds,
        default_status=dg.DefaultSensorStatus["RUNNING" if settings.running else "STOPPED"],
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        stored, events = json.loads(context.cursor or "{}"), list[Any]()
        require_known_format(f"The cursor of {group.name}", stored.get("format", 1), _FORMAT)
        cursor = Cursor(**stored) if stored.get("format") == _FORMAT else Cursor()
        lease.end_killed_runs(context.instance, lease.folder_of(group.project))
        decision = _decide(group, context.instance, cursor, events)
        return dg.SensorResult(
            run_requests=[] if isinstance(decision, str) else [decision],
            skip_reason=decision if isinstance(decision, str) else None,
            asset_events=events,
            cursor=json.dumps(asdict(cursor)),
        )

    return sensor


def _decide(
    group: Group[Any], instance: dg.DagsterInstance, cursor: Cursor, events: list[Any]
) -> dg.RunRequest | str:
    under_way = dg.RunsFilter(statuses=_UNFINISHED, tags={PIPELINE_TAG: group.name})
    if instance.get_run_records(under_way, limit=1):
        return "A run is under way."
    planning, keys = Run(f"{group.name}_plan"), [source.key for source in group.sources]
    plans = instance.get_run_records(dg.RunsFilter(job_name=planning.job), limit=_MAX_ATTEMPTS)
    last, handled = plans[0].dagster_run if plans else None, _is_over(group, plans)
    if last and last.is_success:
        to_do = group.to_do(instance, plans[0].end_time)  # a later table is of someone's own run
        if request := _next_run(group, instance, last.run_id, to_do or []):
            return request
        handled = to_do is not None

    if not (look := result_within(_LOOK_SECONDS, (group.project.path, group.name), _look, group)):
        return "The sources are many or slow, and are still being listed."
    found, awaited = look
    versions = [one.version for one in found]
    # Observed at once, so that the UI shows the artifact as behind from now on.
    events += [
        dg.AssetObservation(key, metadata=one.metadata, tags={VERSION_TAG: one.version})
        for key, one, shown in zip(keys, found, observed_versions(instance, keys), strict=True)
        if one.version != shown
    ]
    if awaited:
        return f"It waits for {awaited[0]}."
    if handled and versions == observed_versions(instance, keys, plans[0].end_time):
        cursor.behind_since = None
        return "Nothing has changed since the last run."
    seen = digest_json(versions)
    if handled and [one.dagster_run.tags.get(SEEN_TAG) for one in plans[:2]] == [seen, seen]:
        return "The runs find other sources or settings than this sensor. Reload the definitions."
    if problems := [one.metadata["problem"] for one in found if "problem" in one.metadata]:
        return " ".join(problems)
    if not _is_quiet(cursor, found, group.project.settings.sensors.quiet_seconds):
        return "The sources have changed. Waiting until they are quiet."
    return _request(group, planning, last.run_id if last else "", {SEEN_TAG: seen})


def _look(group: Group[Any]) -> tuple[list[Observation], list[str]]:
    seconds, lineage = group.project.settings.sensors.quiet_seconds, group.project.lineage
    awaited = [reference.name for reference in lineage.waits_for(group.name)]
    return [source.observe(seconds) for source in group.sources], awaited


def _is_quiet(cursor: Cursor, found: list[Observation], seconds: float) -> bool:
    """Either all has stopped changing, or it does not stop and some new files have."""
    now, parts = time.time(), [one.quiet_version for one in found]
    if cursor.seen != (version := digest_json([one.version for one in found])):
        cursor.seen, cursor.seen_at = version, now
    cursor.behind_since = since = now if cursor.behind_since is None else cursor.behind_since
    overdue = now - since >= _QUIET_SPELLS * seconds and all(parts)
    if now - cursor.seen_at < seconds and not (overdue and cursor.taken != digest_json(parts)):
        return False
    cursor.taken, cursor.behind_since = digest_json(parts), None
    return True


def _next_run(
    group: Group[Any], instance: dg.DagsterInstance, plan: str, to_do: list[Run]
) -> dg.RunRequest | None:
    """One at a time, since a team's own instance may have no limit on the pool."""
    records = instance.get_run_records(dg.RunsFilter(tags={PLAN_TAG: plan}))
    for run in to_do:
        tries = [one for one in records if run.tags.items() <= one.dagster_run.tags.items()]
        if not _is_over(group, tries):
            return _request(group, run, f"{plan} {len(tries)}", {PLAN_TAG: plan})
        if tries[0].dagster_run.status == _Status.CANCELED:
            break
    return None


def _is_over(group: Group[Any], tries: Sequence[dg.RunRecord]) -> bool:
    """Newest first. A step has its own retries, so only a run that was killed is launched again."""
    runs = [record.dagster_run for record in tries]
    # The tag is private. Nothing public tells a failed step from a run that died.
    killed = [
        run.status in _ENDED_BADLY and run.tags.get("dagster/failure_reason") != "STEP_FAILURE"
        for run in runs
    ]
    # A failure is final only if it is the sensor's own, under the conditions of today.
    if not runs or not (runs[0].is_success or runs[0].tags.get(SENSOR_TAG) == _conditions(group)):
        return False
    return not killed[0] or sum(killed) >= _MAX_ATTEMPTS


def _conditions(group: Group[Any]) -> str:
    return digest_json(group.conditions())[:8]


def _request(group: Group[Any], run: Run, after: str, tags: dict[str, str]) -> dg.RunRequest:
    """The run key lets a tick be repeated, and launches the run once."""
    tags = run.tags | tags | {SENSOR_TAG: _conditions(group)}
    return dg.RunRequest(f"{run} after {after}", job_name=run.job, tags=tags)
