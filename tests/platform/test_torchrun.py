"""Real backfills over real torchrun, with ranks and runs that die."""

import os
import shutil
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import dagster as dg
import pytest
from safetensors.torch import load_file, save_file

from tensorkiln import Cache
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.update import writing
from tests.platform.processes import listening, started, wait_for
from tests.tiny import PROMPTS, assert_holds, write_prompts

MANY = {f"p{n}": f"a fox, {n} times " * 40 for n in range(300)}


def shards(project):
    return set((project.root / "cache").glob("*.safetensors"))


@pytest.fixture
def backfilling(project, train, tmp_path):
    train(compute={"processes": 2}, shard_size=20, fast_path="plain")
    write_prompts(project.root / "prompts/a.jsonl", MANY)
    return lambda: started(["tensorkiln", "backfill", "--project", project.root], tmp_path / "log")


def wait_for_a_new_shard(project, family):
    before = shards(project)
    wait_for(lambda: shards(project) - before or family.process.poll() is not None, "a shard")
    assert family.process.poll() is None, family.output


def test_deaths_lose_no_shard_and_leave_no_process(project, backfilling, train, tiny_model):
    with backfilling() as family:
        wait_for_a_new_shard(project, family)
        assert not listening(family.members())
        os.kill(family.members("RANK=1")[0], signal.SIGKILL)
        assert family.process.wait(300) == 1
        assert "Rank 1 was killed" in family.output
        wait_for(lambda: not family.members(), "the ranks to go")
    shown = project.partitions("train_shards", "train", "shards")
    built = {str(int(path.name.split("-")[1])) for path in shards(project)}
    assert {key for key, status in shown.items() if status == "MATERIALIZED"} == built

    with backfilling() as family:
        wait_for_a_new_shard(project, family)
        project.instance.report_run_canceling(
            project.instance.get_runs(limit=1)[0]
        )  # as the UI does
        assert family.process.wait(300) > 128, family.output
        assert "resume" in family.output
        wait_for(lambda: not family.members(), "the ranks to go")

    with backfilling() as family:
        wait_for_a_new_shard(project, family)
        family.process.kill()
        wait_for(lambda: not family.members("RANK=0") + family.members("RANK=1"), "the ranks to go")
        wait_for(lambda: not family.members(), "torchrun to go")

    # The killed run still holds the pool's only slot, until the next run finds it dead.
    killed = project.instance.get_runs(limit=1)[0]
    assert killed.status == dg.DagsterRunStatus.STARTED
    finished = len(shards(project))
    assert finished < 16
    train(shard_size=20)
    assert project.run("backfill").json["pipelines"]["train"]["counts"]["shards"] == 16 - finished
    assert project.instance.get_run_by_id(killed.run_id).status == dg.DagsterRunStatus.FAILURE
    assert_holds(Cache(project.root / "cache"), tiny_model(), MANY)


def workers(family):
    """Each process that is a worker or a torchrun -> its arguments."""
    found = {}
    for pid in family.members():
        with suppress(OSError):
            found[pid] = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    return {pid: line for pid, line in found.items() if "tensorkiln.worker" in line}


@pytest.mark.parametrize("killed", [None, "the worker", "the backfill"])
def test_a_lone_worker_starts_beside_the_first_plan(project, train, tiny_model, tmp_path, killed):
    train(device="cpu")
    seen = {}

    def ended():
        seen.update(workers(family))
        return family.process.poll() is not None

    with started(["tensorkiln", "backfill", "--project", project.root], tmp_path / "log") as family:
        with writing(Folder(project.root / "cache")):  # which holds the plan up
            [early] = wait_for(lambda: workers(family), "the worker")
            if killed:
                os.kill(early if killed == "the worker" else family.process.pid, signal.SIGKILL)
        wait_for(ended, "the backfill")
        wait_for(lambda: not family.members(), "the worker to go")
    if killed != "the backfill":
        assert family.process.returncode == 0, family.output
        assert "Building 4 shards on 1 rank" in family.output
        assert len(seen.keys() - {early}) == bool(killed)
        assert not any("torch.distributed.run" in line for line in seen.values())
        assert_holds(Cache(project.root / "cache"), tiny_model(), PROMPTS)


def test_a_rank_fails_the_run_with_its_own_error(project, train, tiny_model):
    model = shutil.copytree(tiny_model(), project.root / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][ord("Z") - ord("!")] = float("nan")
    save_file(weights, model / "model.safetensors")
    write_prompts(project.root / "prompts/b.jsonl", {"zebra": "the Zebra"})
    train(model="model")
    [error] = project.run("backfill", status=1).json["pipelines"]["train"]["errors"]
    assert error.startswith("Rank 0: ")
    assert "NaN or infinity in 'zebra'" in error
    statuses = list(project.partitions("train_shards", "train", "shards").values())
    assert statuses == ["MATERIALIZED"] * 3 + [None]


def test_the_pool_keeps_two_runs_apart(project, tiny_model, tmp_path):
    write_prompts(project.root / "a.jsonl", PROMPTS)
    entry = {"model": str(tiny_model()), "prompts": "a.jsonl"}
    project.configure(embeddings={name: entry | {"out": name} for name in ("one", "two")})
    for name in ("one", "two"):
        assert project.execute(f"{name}_plan").success
    command = ["tensorkiln", "backfill", "--project", project.root]
    with (
        started([*command, "one"], tmp_path / "one.log") as one,
        started([*command, "two"], tmp_path / "two.log") as two,
    ):
        assert (one.process.wait(400), two.process.wait(400)) == (0, 0), one.output + two.output
    steps = [
        step
        for run in project.instance.get_runs()
        for step in project.instance.get_run_step_stats(run.run_id)
        if step.step_key.endswith("cache")
    ]
    first, second = sorted(steps, key=lambda step: step.start_time)
    assert first.end_time <= second.start_time


def test_a_backfill_that_waits_for_the_pool_says_so_and_can_be_stopped(project, backfilling):
    storage = project.instance.event_log_storage
    storage.set_concurrency_slots("tensorkiln_gpu", 1)
    assert storage.claim_concurrency_slot("tensorkiln_gpu", "another", "step").is_claimed
    with backfilling() as family:
        wait_for(lambda: "Waiting for the pool tensorkiln_gpu" in family.output, "the message")
        family.process.terminate()
        assert family.process.wait(300) > 128


def test_a_run_that_loses_the_race_for_the_pool_can_be_stopped(project, train, tmp_path):
    storage = project.instance.event_log_storage
    storage.set_concurrency_slots("tensorkiln_gpu", 1)
    assert storage.claim_concurrency_slot("tensorkiln_gpu", "another", "step").is_claimed
    # It saw the slot free, so it is in Dagster's own wait.
    (tmp_path / "loser.py").write_text(
        "from tensorkiln.cli.main import run\n"
        "from tensorkiln.resources import lease\n"
        "lease.wait_for_slot = lambda *_: None\n"
        "run()\n"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    command = ["loser", "backfill", "--project", project.root]
    with started(command, tmp_path / "log", PYTHONPATH=path) as family:
        wait_for(
            lambda: storage.get_concurrency_info("tensorkiln_gpu").pending_run_ids, "its claim"
        )
        family.process.send_signal(signal.SIGINT)
        assert family.process.wait(120) == 130, family.output
    assert not storage.get_concurrency_info("tensorkiln_gpu").pending_run_ids
    assert project.instance.get_runs(limit=1)[0].is_finished


def test_first_backfills_at_once_share_one_new_instance(project, tmp_path):
    names = ["one", "two", "three"]
    (project.root / "run").mkdir()
    project.configure(checkpoints={name: {"ckpt_path": "run", "out_dir": name} for name in names})
    with ExitStack() as stack:
        command = ["tensorkiln", "backfill", "--project", project.root]
        families = [stack.enter_context(started([*command, one], tmp_path / one)) for one in names]
        for family in families:
            assert family.process.wait(300) == 1
            assert "There is no checkpoint to convert" in family.output
    assert [run.is_success for run in project.instance.get_runs()] == [True] * 3
