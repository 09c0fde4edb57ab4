"""Nothing is computed twice, and no fault costs a published folder."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors import safe_open

from tensorkiln.checkpoints import build, plan, release, status
from tensorkiln.checkpoints.gate import checks as gate
from tensorkiln.checkpoints.record import FORMAT
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.core.files.locks import holding
from tensorkiln.core.files.records import read_record, write_record
from tensorkiln.core.progress import log
from tests.checkpoints.runs import LAST, contents, edit_settings, flip_bit, weights


def leftovers(out):
    return [path for path in release.work_folder(out).iterdir() if path.is_dir()]


def test_a_second_run_imports_no_torch(convert, arguments):
    convert()
    script = (
        "import sys; from tensorkiln.cli.main import main; assert main(sys.argv[1:]) == 0; "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    for more in ([], ["--dry-run"], ["--recheck"]):
        command = [sys.executable, "-c", script, *arguments, "--verify=load", *more]
        subprocess.run(command, check=True, capture_output=True)


def test_touched_files_are_read_once_and_nothing_is_converted(convert, run, out, monkeypatch):
    convert()
    before = status.stamp_files(out)
    for path in run.rglob("*"):
        path.touch()
    edit_settings(run, lr=1.0)
    assert not convert().json["converted"]
    monkeypatch.delattr(plan, "digest_tensors")
    monkeypatch.delattr(status, "digest_file")
    assert not convert().json["converted"]
    assert status.stamp_files(out) == before


def test_a_copied_release_is_fresh(convert, export, out):
    shutil.copytree(export, out)
    assert not convert(verify="full").json["converted"]
    assert not convert(verify="load").json["converted"]


def test_what_makes_a_release_stale(convert, run):
    def reason(*flags, **options):
        report = convert("--dry-run", *flags, **options).json
        assert report["state"] == "stale"
        return report["reason"]

    assert convert("--dry-run").json["state"] == "missing"
    convert()
    assert convert("--dry-run").json["state"] == "fresh"
    assert "epoch: 10" in reason("--ckpt_epoch", 2)
    assert "weights: ema" in reason("--ckpt_use_ema", "false")
    assert "dtype: bfloat16" in reason("--dtype", "float32")
    assert "shards: 1" in reason("--max-shard-size", "1kB")
    assert "--verify load" in reason(verify="full")
    shutil.copytree(run / "fsdp2_epoch_2", run / LAST, dirs_exist_ok=True)
    assert "weights have changed" in reason()
    edit_settings(run, {"rope_theta": 5.0})
    assert "config.json" in reason()


@pytest.mark.parametrize(
    "damage",
    [Path.unlink, lambda path: os.truncate(path, 1000), lambda path: flip_bit(path, 100_000)],
)
def test_a_damaged_release_is_noticed_and_rebuilt(convert, out, damage):
    convert()
    before = contents(out)
    damage(out / "model.safetensors")
    assert ": model.safetensors " in convert().err
    assert contents(out) == before


def test_recheck_finds_damage_that_left_the_stamps_alone(convert, run, out):
    convert()
    flip_bit(out / "model.safetensors", 100_000)
    note = read_record(release.work_folder(out) / "fresh.json")
    note["stamps"] |= status.stamp_files(out)
    write_record(release.work_folder(out) / "fresh.json", note)
    assert not convert().json["converted"]
    assert convert("--recheck").json["converted"]


def test_a_release_outlives_its_source(convert, run, out):
    convert()
    before = contents(out)
    shutil.rmtree(run)
    settings = ExportSettings(ckpt_path=run, out_dir=out)
    assert status.release_status(None, settings).state == "fresh"
    convert(status=2)
    assert contents(out) == before
    (out / "config.json").unlink()
    assert status.release_status(None, settings).reason == "config.json is missing"


@pytest.mark.parametrize("name", ["notes.txt", "conversion.json"])
def test_a_folder_that_we_did_not_write_is_left_alone(convert, out, name):
    out.mkdir(parents=True)
    (out / name).write_text("{}")
    assert "left alone" in convert(status=2).err
    assert contents(out) == {name: b"{}"}


def test_a_file_added_to_a_release_is_not_lost(convert, out):
    convert()
    (out / "README.md").write_text("A model card")
    assert not convert().json["converted"]
    assert "'README.md'" in convert("--ckpt_epoch", 2, status=2).err
    assert (out / "README.md").exists()


def test_a_file_added_during_a_conversion_is_not_lost(convert, out, monkeypatch):
    convert()
    right = gate.check

    def added_meanwhile(*given):
        (out / "README.md").write_text("A model card")
        return right(*given)

    monkeypatch.setattr(gate, "check", added_meanwhile)
    assert "'README.md'" in convert("--ckpt_epoch", 2, status=2).err
    assert (out / "README.md").exists()


def test_a_future_format_is_refused_untouched(convert, export, out):
    shutil.copytree(export, out)
    record = {"format": FORMAT, "format_version": 2, "versions": {"tensorkiln": "99.0"}}
    (out / "conversion.json").write_text(json.dumps(record))
    before = contents(out)
    assert "Upgrade tensorkiln" in convert(status=2).err
    assert contents(out) == before


def test_a_link_to_an_empty_folder_is_filled_and_the_umask_followed(convert, out, tmp_path):
    (tmp_path / "real").mkdir()
    out.parent.mkdir()
    out.symlink_to(tmp_path / "real")
    umask = os.umask(0o027)
    try:
        convert()
    finally:
        os.umask(umask)
    assert out.is_symlink()
    assert out.stat().st_mode & 0o777 == 0o750
    assert {path.stat().st_mode & 0o777 for path in out.iterdir()} == {0o640}


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_reader_keeps_its_view_through_a_replacement(convert, out, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(release, "_exchange", lambda *_: False)
    convert("--ckpt_epoch", 2)
    old = weights(out)["lm_head.weight"].clone()
    with safe_open(out / "model.safetensors", "pt") as reader:
        convert("--max-shard-size", "100kB")
        assert reader.get_tensor("lm_head.weight").equal(old)
    assert not weights(out)["lm_head.weight"].equal(old)
    assert not (out / "model.safetensors").exists()
    assert not leftovers(out)


def test_a_kill_between_two_renames_is_undone(convert, out):
    convert()
    before = contents(out)
    out.rename(release.work_folder(out) / "previous")
    assert not convert().json["converted"]
    assert contents(out) == before


def test_a_source_that_changes_during_a_run_is_not_published(convert, run, out, monkeypatch):
    right = gate.check

    def overwritten_meanwhile(*given):
        result = right(*given)
        shutil.copytree(run / "fsdp2_epoch_2", run / LAST, dirs_exist_ok=True)
        return result

    monkeypatch.setattr(gate, "check", overwritten_meanwhile)
    assert "changed while it was being read" in convert(status=1).err
    assert not out.exists()


def test_a_source_that_is_emptied_before_it_is_read_gives_a_message(convert, run, monkeypatch):
    right = build.build

    def emptied_first(*given):
        os.truncate(run / LAST / "__1_0.distcp", 0)
        return right(*given)

    monkeypatch.setattr(build, "build", emptied_first)
    assert "__1_0.distcp changed while it was being read" in convert(status=1).err


def test_space_is_checked_before_any_work(convert, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.delattr(build, "build")
    assert "only 1.0 kB is free" in convert(status=1).err


def test_a_write_that_fails_halfway_loses_nothing(convert, out):
    convert("--ckpt_epoch", 2)
    before, limits = contents(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        error = convert(status=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{out}: File too large" in error
    assert contents(out) == before
    assert not leftovers(out)


def test_a_read_only_folder_is_explained(convert, monkeypatch):
    def refuse(path, *_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    monkeypatch.setattr(Path, "mkdir", refuse)  # permissions do not stop root
    assert "Choose a folder that you can write to" in convert(status=1).err


def test_a_second_writer_waits_names_the_first_and_uses_its_work(convert, export, out, monkeypatch):
    locked, waiting, warn = threading.Event(), threading.Event(), log.warning

    def first_writer():
        with holding(release.lock(out)):
            locked.set()
            waiting.wait(60)
            shutil.copytree(export, out)

    monkeypatch.setattr(log, "warning", lambda *given: (warn(*given), waiting.set()))
    first = threading.Thread(target=first_writer)
    first.start()
    locked.wait(60)
    outcome = convert()
    first.join()
    assert f"held by process {os.getpid()}" in outcome.err
    assert not outcome.json["converted"]


def test_signals_at_every_step_leave_a_whole_release(arguments, out):
    """The script imports torch once, and forks a victim for each step."""
    script = Path(__file__).with_name("signal_each_step.py")
    command = [sys.executable, script, out, *arguments, "--verify=load"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    trials = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[")]
    for number in (signal.SIGKILL, signal.SIGTERM):
        epochs = [epoch for sent, _, epoch in trials if sent == number]
        assert epochs == sorted(epochs)
        assert set(epochs) == {2, 10}
    assert {(sent, code) for sent, code, _ in trials} == {(9, -9), (15, 143)}
    assert "run the same command to resume" in done.stderr
    assert not leftovers(out)


def test_a_file_that_would_be_loaded_in_place_of_the_shards_is_noticed(convert, export, out):
    convert("--max-shard-size", "100kB")
    shutil.copy(export / "model.safetensors", out)
    assert "'model.safetensors'" in convert("--max-shard-size", "100kB", status=2).err
