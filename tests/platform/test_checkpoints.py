import math
import os
import shutil
import subprocess
import sys

import pytest

from tensorkiln.checkpoints import build
from tensorkiln.checkpoints.hrm.demo import save_alone
from tests.checkpoints.runs import FIXTURE, LAST, contents, edit_state, read_json

ENTRY = {"ckpt_path": "run", "out_dir": "out", "tokenizer_path": "run/tokenizer", "verify": "load"}


@pytest.fixture
def run(project):
    return shutil.copytree(FIXTURE / "run", project.root / "run")


@pytest.fixture
def configure(project, run):
    def write(**changes):
        project.configure(checkpoints={"release": ENTRY | changes})

    write()
    return write


def backfill(project, *arguments, status=0):
    """The partitions that it ran."""
    runs = project.run("backfill", *arguments, status=status).json["pipelines"]["release"]["runs"]
    return [project.instance.get_run_by_id(run).tags["dagster/partition"] for run in runs[1:]]


def shown(project):
    return project.partitions("release_epochs", "release", "converted")


def test_each_epoch_gets_a_folder_that_outlives_its_source(project, run, configure):
    configure(verify="full", ckpt_use_ema=False)
    out = project.root / "out"
    assert project.status("release")["state"] == "missing"
    assert backfill(project) == ["2", "10"]
    assert shown(project) == {"2": "MATERIALIZED", "10": "MATERIALIZED"}
    metadata = project.metadata("release", "converted", partition="2")
    assert (metadata["checkpoint"], metadata["weights"]) == ("fsdp2_epoch_2", "raw")
    for recorded in read_json(out / "epoch_10/conversion.json")["checks"]:
        check = project.check("release", "converted", recorded["name"])
        assert check.passed
        assert check.metadata["figure"].value == recorded["figure"]

    before = contents(out / "epoch_2"), contents(out / "epoch_10")
    (run / "fsdp2_epoch_2/__1_0.distcp").unlink()  # the trainer is halfway through pruning it
    assert backfill(project) == []
    shutil.rmtree(run)
    code = "import sys; sys.modules.update(torch=None); from tensorkiln.cli.main import run; run()"
    subprocess.run([sys.executable, "-c", code, "backfill", "--project", project.root], check=True)
    assert project.status("release")["state"] == "fresh"
    assert shown(project) == {"2": "MATERIALIZED", "10": "MATERIALIZED"}
    assert (contents(out / "epoch_2"), contents(out / "epoch_10")) == before

    (out / "epoch_2/model.safetensors").unlink()
    status = project.status("release")
    assert status["state"] == "blocked"
    assert "model.safetensors is missing, and its source is gone" in status["reasons"][0]


def test_the_sensor_converts_an_epoch_once_it_is_whole(project, run, configure):
    configure(epochs="latest")
    (run / LAST / ".metadata").unlink()
    assert project.settle("release") == [("release_plan", True), ("release_convert", True)]
    assert shown(project) == {"2": "MATERIALIZED"}
    os.truncate(run / LAST / "__1_0.distcp", 1000)
    assert project.settle("release") == []

    shutil.copy(FIXTURE / "run" / LAST / ".metadata", run / LAST)  # as rsync sends it: first
    assert project.settle("release") == [("release_plan", True)]
    assert not project.check("release", "epochs", "none_waiting").passed
    assert "__1_0.distcp is cut short" in project.status("release")["reasons"][0]

    shutil.copy(FIXTURE / "run" / LAST / "__1_0.distcp", run / LAST)
    assert project.settle("release") == [("release_plan", True), ("release_convert", True)]
    assert shown(project) == {"2": "MATERIALIZED", "10": "MATERIALIZED"}
    assert project.check("release", "epochs", "none_waiting").passed


def test_a_refused_epoch_fails_alone_and_is_not_computed_again(
    project, run, configure, monkeypatch
):
    edit_state(run, lambda state: state["model"]["model.zL_init"].fill_(math.nan))
    assert backfill(project, status=1) == ["2", "10"]
    assert shown(project) == {"2": "MATERIALIZED", "10": "FAILED"}
    assert not (project.root / "out/epoch_10").exists()
    status = project.status("release")
    assert status["state"] == "blocked"
    assert "model.z_L_init is not finite" in status["reasons"][0]

    built, right = [], build.build
    monkeypatch.setattr(build, "build", lambda *given: built.append(given) or right(*given))
    assert backfill(project, status=1) == ["10"]
    assert not project.check("release", "converted", "tensors").passed
    assert not built
    backfill(project, "--partitions", "10", status=1)
    assert len(built) == 1

    shutil.copytree(FIXTURE / "run" / LAST, run / LAST, dirs_exist_ok=True)
    assert backfill(project) == ["10"]
    assert project.check("release", "converted", "tensors").passed


def test_the_commands_work_is_found(project, run, configure, cli):
    configure(epochs=[10, 12])
    out = project.root / "out/epoch_10"
    command = ["convert", "--ckpt_path", run, "--out_dir", out, "--verify", "load"]
    command += ["--tokenizer_path", run / "tokenizer"]
    for dtype in ("bfloat16", "float32"):
        cli(*command, "--dtype", dtype)
        configure(epochs=[10, 12], dtype=dtype)
        assert backfill(project) == ["10"]
        metadata = project.metadata("release", "converted", partition="10")
        assert (metadata["dtype"], metadata["converted_now"]) == (dtype, False)
    assert project.status("release")["reasons"] == ["waiting: checkpoint 12 is not there"]
    configure(epochs=[10])
    assert "dtype: float32 is published" in project.status("release")["reasons"][0]


def test_with_a_config_a_partition_is_a_dcp_folder(project):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=8, n_embd=4, n_head=1, n_layer=1, bos_token_id=0, eos_token_id=0)
    config.save_pretrained(project.root / "config")
    for name in ("step-1000", "step=900|best"):
        save_alone({"model": GPT2LMHeadModel(config).state_dict()}, project.root / "run" / name)
    (project.root / "run/latest").symlink_to("step-1000")
    entry = {"ckpt_path": "run", "hf_config": "config", "out_dir": "out", "verify": "load"}
    project.configure(checkpoints={"release": entry})
    assert backfill(project) == ["step_900_best", "step-1000"]
    assert read_json(project.root / "out/step-1000/conversion.json")["epoch"] == 1000
    assert not project.check("release", "converted", "logits").passed
    assert backfill(project) == []
