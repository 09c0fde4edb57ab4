"""Backfills through a real Slurm, with jobs that are preempted, time out and are cancelled."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorkiln import Cache
from tests.cluster.claims import claimed, shard_stamps, while_alive
from tests.cluster.servers import output_of, slurm_cluster
from tests.platform.processes import started, wait_for
from tests.tiny import PROMPTS, assert_holds

SLURM = {"launcher": "slurm", "partition": "spare", "time": "30:00"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as variables:
        yield variables


@pytest.fixture
def slurm(cluster, monkeypatch):
    for name, value in cluster.items():
        monkeypatch.setenv(name, value)


def jobs(*flags, fields="%i"):
    return output_of("squeue", "--noheader", "--sort=i", f"--format={fields}", *flags).splitlines()


def state_of(job):
    return jobs(f"--jobs={job}", "--states=all", fields="%T")[0]


def run_log(project):
    run = project.instance.get_runs(limit=1)[0]
    return "\n".join(entry.user_message for entry in project.instance.all_logs(run.run_id))


def backfilling(project, tmp_path, **variables):
    return started(
        ["tensorkiln", "backfill", "--project", project.root], tmp_path / "log", **variables
    )


def test_a_build_outlives_preemption_a_time_limit_and_a_lost_node(
    slurm, project, train, tiny_model, tmp_path
):
    project.root = project.root.rename(project.root.with_name("it's 100%j $HOME"))
    train(SLURM | {"nodes": 2, "gpus_per_node": 1}, device="cpu", fast_path="plain")
    assert project.execute("train_plan").success
    cache = project.root / "cache"
    # As if Dagster itself ran in a job, for a user with a filter on squeue.
    outer = {"SLURM_JOB_ID": "99", "SLURM_NTASKS": "7", "SQUEUE_PARTITION": "urgent"}
    with claimed(cache) as claims, backfilling(project, tmp_path, **outer) as family:
        claims.let_build(0, family)
        [preempted] = jobs()
        assert jobs(fields="%D %b %P %l %C") == ["2 gres:gpu:1 spare 30:00 8"]
        while_alive(family, lambda: "Building 4 shards on 2 ranks" in run_log(project))
        output_of("sbatch", "--exclusive", "--nodes=2", "--output=/dev/null", "--wrap=true")

        while_alive(family, lambda: f"job {preempted} ended as PREEMPTED" in family.output)
        [late] = while_alive(family, lambda: jobs("--partition=spare", "--states=running"))
        claims.let_build(1, family)
        # Slurm refuses "now" if the second has passed when the request arrives.
        end = ["scontrol", "update", f"JobId={late}", "EndTime=now"]
        wait_for(lambda: subprocess.run(end).returncode == 0, "the new time limit")
        while_alive(family, lambda: f"job {late} ended as TIMEOUT" in family.output)

        kept = shard_stamps(cache)
        while_alive(family, lambda: len(family.members("RANK=0")) == 2)
        for pid in family.members("TENSORKILN_NODE=1/2"):
            os.kill(pid, signal.SIGKILL)
        claims.release()
        assert family.process.wait(400) == 0, family.output
    assert len(kept) == 2
    assert kept < shard_stamps(cache)
    assert_holds(Cache(cache), tiny_model(), PROMPTS)
    assert set(project.partitions("train_shards", "train", "shards").values()) == {"MATERIALIZED"}
    assert "[pipes] unexpected" not in run_log(project)


def test_ending_the_run_cancels_the_job_and_the_other_way_round(slurm, project, train, tmp_path):
    train(SLURM)
    assert project.execute("train_plan").success
    with claimed(project.root / "cache"), backfilling(project, tmp_path) as family:
        while_alive(family, lambda: "Building 4 shards" in run_log(project))
        [job] = jobs()
        family.process.terminate()
        assert family.process.wait(400) > 128, family.output
        assert state_of(job) == "CANCELLED"
        wait_for(lambda: not family.members(), "the ranks to go")

    def cancel_once_pending():
        wait_for(lambda: "is pending: JobHeldUser" in run_log(project), "the job")
        output_of("scancel", *jobs())

    train(SLURM | {"sbatch_flags": ["--hold"]})
    with ThreadPoolExecutor(1) as somebody:
        somebody.submit(cancel_once_pending)
        assert "ended as CANCELLED. Finished shards are kept" in error_of(project)
    assert not jobs()


def error_of(project):
    [error] = project.run("backfill", status=1).json["pipelines"]["train"]["errors"]
    return error


def test_a_job_that_is_refused_or_fails_says_why(slurm, project, train):
    train(SLURM | {"partition": "nowhere"})
    assert "invalid partition specified: nowhere" in error_of(project)

    python = project.root / "python"
    python.write_text("#!/bin/sh\necho No module named torch >&2\nexit 1\n")
    python.chmod(0o755)
    train(SLURM | {"python": "python"})
    error = error_of(project)
    assert "ended as FAILED" in error
    assert "No module named torch" in error


def test_what_a_small_cluster_cannot_show(project, train, monkeypatch, tmp_path):
    def stand_in(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    train(SLURM)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "this machine has no sbatch" in error_of(project)

    stand_in("sbatch", "echo 'Welcome, user 42'; echo '7;cluster'")
    stand_in("squeue", '[ -e "$0.asked" ] && echo TIMEOUT || { : > "$0.asked"; exit 1; }')
    assert "job 7 ended as TIMEOUT. It finished no shard" in error_of(project)
    assert "job 7 is unreachable" in run_log(project)

    stand_in("squeue", "echo FAILED")
    assert "a folder that every node has" in error_of(project)


@pytest.mark.parametrize(
    ("compute", "problem"),
    [
        (
            "{launcher: slurm, time: 12:00:00}",
            "compute.time: Input should be a valid string. Put it",
        ),
        ("{launcher: slurm, time: 4h}", "compute.time: give minutes, or a time such as"),
        ("{launcher: slurm, sbatch_flags: [-A lab]}", "in its long form"),
        ("{launcher: slurm, devices: [0]}", "Give gpus_per_node instead"),
        ("{launcher: slurm, sbatch_flags: [--clusters=b]}", "set SLURM_CLUSTERS"),
        ("{launcher: slurm, sbatch_flags: [--output=log]}", "drop --output=log"),
        ("{launcher: slurm, sbatch_flags: ['--gres=gpu:h100:8']}", "give gpus_per_node too"),
        ("{nodes: 8}", "line 1, compute: only `launcher: slurm` takes nodes"),
    ],
)
def test_compute_keys_that_would_mislead_are_refused(project, compute, problem):
    (project.root / "tensorkiln.yaml").write_text(f"compute: {compute}")
    assert problem in project.run("status", status=2).err
