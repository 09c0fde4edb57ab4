"""The sensor of a pipeline: when its sources have changed and gone quiet, plan, then build."""

import json
import time
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import dagster as dg

from tensorkiln.assets.sources import combined_version, sighting_metadata
from tensorkiln.assets.tags import PIPELINE_TAG, SEEN_TAG
from tensorkiln.core.formats import require_known_format
from tensorkiln.jobs.workflow import Run, Workflow
from tensorkiln.project.file import Project
from tensorkiln.resources import lease

_RUN_KEY_TAG = "dagster/run_key"
_MAX_ATTEMPTS = 3
_UNFINISHED = [
    getattr(dg.DagsterRunStatus, name) for name in ("QUEUED", "STARTING", "STARTED", "CANCELING")
]


@dataclass
class Cursor:
    """All that the sensor knows. Dagster stores it with the tick, so it outlives the daemon."""

    format: int = 1
    seen: dict[str, str] = field(default_factory=dict)
    seen_at: float = 0.0
    handled: str | None = None
    """The version of the sources that the last sequence of runs began from."""
    attempts: int = 0
    request: str | None = None
    """The run that is under way."""
    planning: bool = False
    queue: list[dict[str, Any]] = field(default_factory=list)


def sources_sensor(workflow: Workflow, project: Project) -> dg.SensorDefinition:
    settings, leases = project.settings.sensors, lease.folder_of(project)

    @dg.sensor(
        name=f"{workflow.name}_sensor",
        description="Plans and builds when the sources have changed and are quiet again.",
        jobs=workflow.jobs,
        minimum_interval_seconds=settings.interval_seconds,
        default_status=dg.DefaultSensorStatus["RUNNING" if settings.running else "STOPPED"],
    )
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        stored, instance = json.loads(context.cursor or "{}"), context.instance
        require_known_format(f"The cursor of {workflow.name}", stored.get("format", 1), 1)
        cursor = Cursor(**stored)
        lease.end_killed_runs(instance, leases)
        sightings = {source.key: source.look() for source in workflow.sources}
        # Observed at once, so that the UI shows the artifact as behind from now on.
        observations = [
            dg.AssetObservation(
                key, metadata=sighting_metadata(one), tags={"dagster/data_version": one.version}
            )
            for key, one in sightings.items()
            if cursor.seen.get(key.to_user_string()) != one.version
        ]
        if observations:
            cursor.seen = {key.to_user_string(): one.version for key, one in sightings.items()}
            cursor.seen_at, cursor.attempts = time.time(), 0
        version = combined_version(sightings.values())

        def decide() -> Run | str:
            mine = dg.RunsFilter(tags={PIPELINE_TAG: workflow.name}, statuses=_UNFINISHED)
            if instance.get_run_records(mine, limit=1):
                return "A run is under way."
            _take_result(cursor, workflow, instance, leases)
            if cursor.queue:
                return Run(**cursor.queue.pop(0))
            if cursor.handled == version:
                return "Nothing has changed since the last run."
            if problems := [one.problem for one in sightings.values() if one.problem]:
                return " ".join(problems)
            if time.time() - cursor.seen_at < settings.quiet_seconds:
                return "The sources have changed. Waiting until they are quiet."
            cursor.handled, cursor.planning = version, True
            cursor.attempts += 1
            return workflow.plan({SEEN_TAG: version})

        decision, requests = decide(), []
        if isinstance(decision, Run):
            cursor.request = uuid.uuid4().hex
            requests = [dg.RunRequest(cursor.request, job_name=decision.job, tags=decision.tags)]
        return dg.SensorResult(
            run_requests=requests,
            skip_reason=decision if isinstance(decision, str) else None,
            asset_events=list(observations),
            cursor=json.dumps(asdict(cursor)),
        )

    return sensor


def _take_result(
    cursor: Cursor, workflow: Workflow, instance: dg.DagsterInstance, leases: Path
) -> None:
    """Move on from the run that has ended."""
    if cursor.request is None:
        return
    records = instance.get_run_records(dg.RunsFilter(tags={_RUN_KEY_TAG: cursor.request}), limit=1)
    run = records[0].dagster_run if records else None
    if run and run.status == dg.DagsterRunStatus.SUCCESS:
        if cursor.planning:
            cursor.queue = [asdict(one) for one in workflow.remaining(instance)]
    elif run and run.status == dg.DagsterRunStatus.CANCELED:
        cursor.queue = []
    elif run and lease.needs_mending(leases, workflow.name, run.run_id):
        pass
    elif cursor.attempts < _MAX_ATTEMPTS:
        # Killed, lost in a restart or out of luck: begin again, after another quiet spell.
        cursor.handled, cursor.seen_at = None, time.time()
    cursor.request, cursor.planning = None, False
