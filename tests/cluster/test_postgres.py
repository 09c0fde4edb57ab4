"""A team's instance on a real PostgreSQL, configured as the manual says."""

import os
import re
import signal
from pathlib import Path

import dagster as dg
import pytest

from tensorkiln import Cache
from tests.cluster.claims import claimed, while_alive
from tests.cluster.servers import postgres_server
from tests.platform.processes import started, wait_for
from tests.tiny import PROMPTS, assert_holds

MANUAL = Path(__file__).parents[2] / "docs/operations.md"


@pytest.fixture
def home(project, tmp_path, monkeypatch):
    pytest.importorskip("dagster_postgres")
    [configuration] = re.findall(r"```yaml\n(# \$DAGSTER_HOME.*?)```", MANUAL.read_text(), re.S)
    (tmp_path / "home").mkdir()
    (tmp_path / "home/dagster.yaml").write_text(configuration)
    monkeypatch.setenv("DAGSTER_HOME", str(tmp_path / "home"))
    with postgres_server() as url:
        monkeypatch.setenv("DAGSTER_POSTGRES_URL", url)
        yield tmp_path / "home"
        project.close()


def test_runs_partitions_pools_and_sensors_live_in_postgres(
    home, project, train, tiny_model, tmp_path
):
    train({"restarts": 1}, fast_path="plain")
    assert project.execute("train_plan").success
    slots = project.instance.event_log_storage
    command = ["tensorkiln", "backfill", "--project", project.root]
    with claimed(project.root / "cache"), started(command, tmp_path / "log") as family:
        [rank] = while_alive(family, lambda: family.members("RANK=0"))
        os.kill(rank, signal.SIGKILL)
        while_alive(family, lambda: family.members("TORCHELASTIC_RESTART_COUNT=1"))
        family.process.kill()
        wait_for(lambda: not family.members(), "the ranks to go")
    [killed] = slots.get_concurrency_info("tensorkiln_gpu").active_run_ids

    assert project.settle("train") == [("train_publish", True)]
    assert project.instance.get_run_by_id(killed).status == dg.DagsterRunStatus.FAILURE
    assert not slots.get_concurrency_info("tensorkiln_gpu").active_run_ids
    assert (
        list(project.partitions("train_shards", "train", "shards").values()) == ["MATERIALIZED"] * 4
    )
    assert project.check("train", "cache", "every_id_present").passed
    assert_holds(Cache(project.root / "cache"), tiny_model(), PROMPTS)
    assert not list(tmp_path.rglob("*.db"))
