"""A group's asset jobs."""

from typing import Any

import dagster as dg

from tensorkiln.assets.group import Group
from tensorkiln.assets.runs import PIPELINE_TAG, REBUILD_TAG


def asset_jobs(group: Group[Any]) -> list[Any]:
    planning = [*(source.key.path[1] for source in group.sources), group.table]
    plan = {"plan": (planning, "Read the sources, and add partitions for what is missing.")}
    return [
        dg.define_asset_job(
            f"{group.name}_{job}",
            dg.AssetSelection.assets(*map(group.key, planning * (job == "rebuild") + assets)),
            description=description,
            tags={PIPELINE_TAG: group.name} | ({REBUILD_TAG: "true"} if job == "rebuild" else {}),
            # A process for each step would cost seconds, and the heavy work has its own anyway.
            executor_def=dg.in_process_executor,
        )
        for job, (assets, description) in {**plan, **group.jobs}.items()
    ]
