import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tensorkiln import KilnError, ProbeDataset
from tensorkiln.cli.main import run
from tensorkiln.probes.settings import ProbeSettings
from tensorkiln.probes.snapshots import layouts
from tensorkiln.probes.write import build, normalise
from tensorkiln.probes.write.plan import writing
from tests.probes.conftest import (
    CAUSAL,
    FLAGS,
    NAMES,
    OUT,
    arguments,
    assert_expected_dataset,
    assert_same_item,
    expected,
    files,
    load,
    set_a_value,
    the_value,
)

# The child only runs the command, on tensors too small for torch's thread pool.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def run_forked(prepare, **changes):
    """The real program in a process of its own, without the cost of importing torch again."""
    if (child := os.fork()) == 0:
        try:
            sys.argv = ["tensorkiln", *arguments(**changes)]
            torch.set_num_threads(1)  # makes the pool again, before several threads would
            prepare()
            run()
        except SystemExit as stop:
            os._exit(stop.code)
        finally:
            os._exit(70)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def signal_before_rename(number, signal_number):
    renames, real = itertools.count(), Path.replace

    def replace(path, target):
        if next(renames) == number:
            os.kill(os.getpid(), signal_number)
        return real(path, target)

    return lambda: setattr(Path, "replace", replace)


def test_a_kill_before_any_rename_leaves_the_old_dataset_or_the_new(probe):
    only = {"self_root": None, "causal_root": None}
    probe(**only, chunks=1)
    OUT.rename("old")
    seen = set()
    for number in itertools.count():
        shutil.rmtree(OUT, ignore_errors=True)
        shutil.copytree("old", OUT)
        status = run_forked(signal_before_rename(number, signal.SIGKILL), **only)
        if status == 0:
            break
        assert status == -signal.SIGKILL
        items = list(ProbeDataset(OUT))
        [chunks] = {len(item["features"]["late"]) for item in items}
        for item, name in zip(items, NAMES[4:], strict=True):
            assert item["features"]["late"].equal(expected(name)["features"]["late"][:chunks])
        built = probe(**only).json["built"]
        seen.add((chunks, len(built)))
        assert number < 4 or not built  # two items and their records come first
        for item, name in zip(ProbeDataset(OUT), NAMES[4:], strict=True):
            assert_same_item(item, expected(name))
        assert not list(OUT.rglob("*.kiln-tmp"))
    assert {(1, 2), (1, 0), (2, 0)} <= seen


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_and_keeps_finished_items(probe, signal_number):
    def prepare():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal_before_rename(1, signal_number)()
        real = build._save
        build._save = lambda *given: (time.sleep(0.2), real(*given))

    assert run_forked(prepare) == 128 + signal_number
    assert 0 < len(probe().json["built"]) < 6
    assert_expected_dataset()


def test_a_write_that_fails_midway_is_explained_and_loses_nothing(probe):
    probe()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        error = probe(chunks=3, status=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ".pt: File too large. Raise the limit" in error
    assert not list(OUT.rglob("*.kiln-tmp"))
    assert probe().json["built"] == []


def test_space_is_checked_before_writing(probe, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "only 1.0 kB is free" in probe(status=1).err
    assert not list(OUT.rglob("*.pt"))


def test_a_read_only_folder_is_explained_and_loses_nothing(probe):
    def prepare():
        sys.stderr = Path("stderr").open("w", buffering=1)  # noqa: SIM115
        if os.geteuid() == 0:  # root may write anywhere
            os.setuid(65534)

    probe()
    Path().chmod(0o755)
    subprocess.run(["chmod", "-R", "a-w", OUT], check=True)
    assert run_forked(prepare, chunks=3) == 1
    assert "out/.kiln/lock: Permission denied. Check its" in Path("stderr").read_text()
    assert_same_item(ProbeDataset(OUT)[0], expected(NAMES[0]))


def test_a_second_writer_waits_and_names_the_first(cli, snapshots):
    cli(*arguments())
    with writing(ProbeSettings(**FLAGS)):
        command = [sys.executable, "-m", "tensorkiln", *arguments()]
        second = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert f"held by process {os.getpid()}" in second.stderr.readline()
        assert second.poll() is None
    assert second.wait(60) == 0
    second.stderr.close()


def test_a_snapshot_changed_while_it_is_read_is_not_stored(probe, monkeypatch):
    real = build.normalise

    def change_then_read(settings, family, prompt_id, path):
        if (family, prompt_id) == ("causal_forcing", 1):
            set_a_value(2)
        return real(settings, family, prompt_id, path)

    set_a_value(1)
    with monkeypatch.context() as patch:
        patch.setattr(build, "normalise", change_then_read)
        assert "changed while it was being read" in probe(status=1).err
    set_a_value(1)
    assert probe().json["built"] == ["causal_forcing/prompt_0001"]
    assert the_value(load(OUT / "causal_forcing/prompt_0001.pt")) == 1


def test_a_large_snapshot_overwritten_after_it_is_opened_kills_nothing(probe):
    def prepare():
        sys.stderr = Path("stderr").open("w", buffering=1)  # noqa: SIM115
        normalise._MAP_ABOVE_BYTES, real = 0, layouts._described

        def overwrite_first(*given, **options):
            CAUSAL.write_bytes(b"")
            return real(*given, **options)

        layouts._described = overwrite_first

    shutil.rmtree("causal/runs/prompt_0000")
    assert run_forked(prepare, self_root=None, hy_root=None, max_prompts="all") == 1
    assert f"{CAUSAL} changed while it was being read" in Path("stderr").read_text()


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("manifest.json", "dataset_version"),
        (".kiln/digests.json", "format"),
        (".kiln/records/self_forcing/prompt_0000.json", "format"),
    ],
)
def test_a_format_from_the_future_is_refused_untouched(probe, name, key):
    probe()
    (OUT / name).write_text(json.dumps({key: 3, "checksum": "of a new kind"}))
    before = files()
    assert "Upgrade tensorkiln" in probe(chunks=3, status=2).err
    assert files() == before
    if name == "manifest.json":
        with pytest.raises(KilnError, match="Upgrade tensorkiln"):
            ProbeDataset(OUT)


@pytest.mark.parametrize("text", ['{"name": "a web app"}', "notes"])
def test_someone_elses_manifest_is_left_alone(probe, text):
    OUT.mkdir()
    (OUT / "manifest.json").write_text(text)
    assert "out/manifest.json is not" in probe(status=2).err
    assert [path.read_text() for path in OUT.iterdir()] == [text]
