import math
import os
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from tensorkiln import save_witness
from tensorkiln.checkpoints import build
from tensorkiln.checkpoints.hrm.demo import save_alone
from tests.checkpoints.runs import (
    FIXTURE,
    LAST,
    close_folder,
    contents,
    edit_state,
    read_json,
    tiny_llama,
)
from tests.checkpoints.trainers.helpers import FIXTURES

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
        assert check.metadata["figure"].value == pytest.approx(recorded["figure"], rel=0.005)
        assert check.metadata["figure"].value == float(f"{recorded['figure']:.3g}")
        assert check.description.startswith("Epoch 10.")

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


@pytest.fixture
def save_llama(project):
    """Writes a project for a run of a tiny Llama, and gives a function that saves a checkpoint."""
    tiny_llama().config.save_pretrained(project.root / "config")
    (project.root / "run").mkdir()

    def save(name, prefix="", **changes):
        entry = {"ckpt_path": "run", "hf_config": "config", "out_dir": "out", "verify": "load"}
        project.configure(checkpoints={"release": entry | changes})
        state = {prefix + key: tensor for key, tensor in tiny_llama().state_dict().items()}
        save_alone({"model": state}, project.root / name)

    return save


@pytest.mark.parametrize(
    ("name", "state", "said"),
    [
        ("run/checkpoint-5/my_weights", "blocked", "checkpoint-5/my_weights"),
        ("elsewhere/step-5", "missing", "If the run has not saved yet"),
    ],
)
def test_a_run_in_which_nothing_is_recognised_is_not_fresh(project, save_llama, name, state, said):
    save_llama(name)
    assert project.status("release")["state"] == state
    assert said in project.run("backfill", "--dry-run", status=1).out
    assert said in project.run("backfill", status=1).err
    assert not (project.root / "out").exists()


def test_a_run_whose_only_checkpoint_is_unfinished_is_not_fresh(project, save_llama):
    save_llama("run/step-5")
    (project.root / "run/step-5/.metadata").unlink()
    assert "still being saved" in project.run("backfill", status=1).err


def test_a_latest_link_is_no_partition(project, save_llama):
    link = project.root / "run/latest"
    for name in ("run/step-1/model", "elsewhere/step-2"):
        save_llama(name)
        link.unlink(missing_ok=True)
        link.symlink_to(project.root / name)
        if name.startswith("run"):
            assert backfill(project) == ["step-1"]
    assert backfill(project) == ["step-2"]
    assert set(shown(project)) == {"step-1", "step-2"}


def test_a_release_that_is_named_after_a_link_stays_fresh(project, save_llama, cli):
    save_llama("elsewhere/step-2")
    root = project.root
    (root / "run/latest").symlink_to("../elsewhere/step-2")
    flags = ["--ckpt-path", root / "run", "--hf-config", root / "config", "--verify", "load"]
    cli("convert", *flags, "--out", root / "out/latest")
    assert project.status("release")["counts"] == {"releases": 1, "fresh": 1}


def test_the_latest_is_chosen_by_step_or_asked_about(project, save_llama):
    for name in ("step=100-loss=2.91", "step=200-loss=1.45"):
        save_llama(f"run/{name}", epochs="latest")
    assert backfill(project) == ["step_200-loss_1_45"]
    save_llama("run/final", epochs="latest")
    assert "do not say which is the newest" in project.run("backfill", status=1).err


def test_a_dry_run_refuses_the_keys_that_the_gate_refuses(project, save_llama):
    save_llama("run/step-1", prefix="policy.")
    assert "the prefix 'policy.'" in project.run("backfill", "--dry-run", status=1).out
    assert not (project.root / "out").exists()
    assert "the prefix 'policy.'" in project.run("backfill", status=1).err
    assert project.status("release")["state"] == "blocked"


def test_warnings_reach_the_terminal_on_every_backfill(project, save_llama):
    save_llama("run/step-1", epochs=[1, 2])
    for _ in range(2):
        outcome = project.run("backfill", "--rebuild")
        assert outcome.err.count("warning: logits: not run") == 1
        assert "warning: waiting: checkpoint 2 is not there" in outcome.err
        assert "--rebuild is not used" in outcome.err
    assert "waiting: checkpoint 2 is not there" in outcome.json["pipelines"]["release"]["warnings"]


def test_a_closed_or_damaged_release_blocks(project, save_llama, monkeypatch):
    save_llama("run/step-1")
    backfill(project)
    with monkeypatch.context() as patch:
        close_folder(patch, project.root / "out")
        assert "Permission denied" in project.status("release")["reasons"][0]
    os.truncate(project.root / "out/step-1/conversion.json", 99)
    assert project.status("release")["state"] == "blocked"
    assert "conversion.json is damaged" in project.run("backfill", status=1).err


def test_a_sensor_goes_on_from_a_cursor_of_0_1_0(project, configure):
    assert project.execute("release_plan").success
    project._sensor_cursors["release"] = (
        '{"format": 1, "seen": {"release/training_run": "7cd09068dd83d1881c0179453d94c759"}, '
        '"seen_at": 1.5, "handled": "1279538d0e317fb1", "attempts": 1, "request": null, '
        '"planning": false, "queue": [{"job": "release_convert", '
        '"tags": {"dagster/partition": "10"}, "work": 1}]}'
    )
    assert all(success for _, success in project.settle("release"))
    assert shown(project) == {"2": "MATERIALIZED", "10": "MATERIALIZED"}


def test_the_sensor_follows_a_verl_run_and_its_witness(project):
    run = shutil.copytree(FIXTURES / "verl/run", project.root / "run")
    last = run / "global_step_2/actor/model_world_size_3_rank_2.pt"
    whole = last.read_bytes()
    last.write_bytes(whole[:5000])
    project.configure(checkpoints={"release": {"ckpt_path": "run", "out_dir": "out"}})
    project.settle("release")
    assert shown(project) == {"global_step_1": "MATERIALIZED"}
    assert "rank_2.pt is cut short" in project.status("release")["reasons"][0]
    assert not project.check("release", "converted", "logits").passed

    last.write_bytes(whole)
    project.settle("release")
    live = load_file(FIXTURES / "verl/expected.safetensors")
    save_witness(run / "global_step_2", lambda input_ids: live["logits"], input_ids=live["ids"])
    assert project.settle("release") == [("release_plan", True), ("release_convert", True)]
    assert project.check("release", "converted", "logits").passed

    shutil.rmtree(run)
    assert project.status("release")["state"] == "fresh"
