import base64
import signal
import subprocess
import sys
from itertools import product

import dagster as dg
import pandas as pd
import pytest
import torch

from tensorkiln import ProbeDataset, Recorder
from tensorkiln.probes import demo
from tensorkiln.probes.read.manifest import ROLES
from tensorkiln.probes.report.plot import MEASURES, plot

FAMILIES = ["self_forcing", "hy_worldplay"]
ENTRY = {"self_root": "self", "hy_root": "hy", "output_root": "out"}


@pytest.fixture
def record(project):
    """Writes a project with the dataset `probes`, and gives a function that records prompts."""
    project.configure(probes={"probes": ENTRY})

    def write(*prompt_ids):
        for prompt_id in prompt_ids:
            demo.write_hy_worldplay(project.root / "hy", prompt_id, 2)
        return [demo.write_self_forcing(project.root / "self", one, 2) for one in prompt_ids]

    return write


def backfill(project, *arguments, status=0):
    runs = project.run("backfill", *arguments, status=status).json["pipelines"]["probes"]["runs"]
    return [project.instance.get_run_by_id(run).job_name.removeprefix("probes_") for run in runs]


def shown(project):
    key = dg.AssetKey(["probes", "items"])
    partitions = project.definitions.resolve_assets_def(key).partitions_def
    keys = partitions.get_partition_keys(dynamic_partitions_store=project.instance)
    statuses = project.instance.get_status_by_partition(key, keys, partitions)
    return {str(one): getattr(statuses[one], "value", None) for one in keys}


def test_a_backfill_shows_its_items_and_the_report(project, record):
    record(0, 1, 2)
    demo.write_self_forcing(project.root / "self", 3, 2)
    assert project.status("probes")["state"] == "missing"
    assert backfill(project) == ["plan", "publish"]
    assert shown(project) == {f"{f}|{n}": "MATERIALIZED" for f in FAMILIES for n in range(3)}
    assert ProbeDataset(project.root / "out").prompt_ids == [0, 1, 2]
    item = project.metadata("probes", "items", partition="self_forcing|1")
    assert (item["prompt"], item["shape"]) == ("synthetic prompt 1", "4 x 4 x 231 x 2")
    png = (project.root / "out/report/features.png").read_bytes()
    assert base64.b64encode(png).decode() in project.metadata("probes", "report")["plots"]
    assert project.check("probes", "manifest", "prompts_agree").passed
    rows = project.metadata("probes", "report")["summary"].records
    figures = [one for row in rows for one in row.data.values() if isinstance(one, float)]
    assert figures == [float(f"{one:.3g}") for one in figures] != []

    status = project.status("probes")
    assert status["state"] == "fresh"
    assert status["reasons"] == ["waiting (no snapshot yet from hy_worldplay): prompt 3"]
    code = (
        "import sys; sys.modules.update(torch=None, matplotlib=None)\n"
        "from tensorkiln.cli.main import run; run()"
    )
    command = [sys.executable, "-c", code, "backfill", "--project", project.root]
    assert b"probes_items" not in subprocess.run(command, check=True, capture_output=True).stderr


def test_a_bad_snapshot_fails_one_run_and_its_check_until_it_is_removed(project, record):
    bad = record(0, 1, 2)[1]
    saved = torch.load(bad)
    saved["records"]["block_14_hidden"]["1:2"][0, 0] = torch.nan
    torch.save(saved, bad)
    assert [success for _, success in project.settle("probes")] == [True, False]
    assert [key for key, one in shown(project).items() if one != "MATERIALIZED"] == [
        "self_forcing|1"
    ]
    check = project.check("probes", "items", "values_finite")
    assert not check.passed
    assert "layer 14, chunk 1, step 2" in check.description
    assert not project.check("probes", "manifest", "every_item_good").passed
    assert not (project.root / "out/manifest.json").exists()
    status = project.status("probes")
    assert status["state"] == "blocked"
    assert any("a NaN at layer 14" in reason for reason in status["reasons"])

    bad.unlink()
    assert all(success for _, success in project.settle("probes"))
    assert project.check("probes", "items", "values_finite").passed
    assert ProbeDataset(project.root / "out").prompt_ids == [0, 2]


def test_the_manifest_is_stopped_by_another_width_and_shows_its_warnings(project, record):
    project.configure(probes={"probes": ENTRY | {"steps": 3}})
    record(0, 1)
    demo.write_self_forcing(project.root / "self", 1, 3)
    assert not project.execute("probes_publish").success
    assert not project.check("probes", "manifest", "widths_agree").passed
    assert not (project.root / "out/manifest.json").exists()
    record(1)
    assert project.execute("probes_publish").success
    warning = project.check("probes", "manifest", "timesteps_match_steps")
    assert (warning.passed, warning.severity) == (False, dg.AssetCheckSeverity.WARN)


def test_the_sensor_waits_for_whole_prompts(project, record):
    (project.root / "hy").mkdir()
    demo.write_self_forcing(project.root / "self", 0, 2)
    assert "No prompt has a snapshot in every family" in project.tick("probes").skip_message
    record(0)
    project.settle("probes")
    assert ProbeDataset(project.root / "out").prompt_ids == [0]

    record(1)
    first = (project.root / "out/self_forcing/prompt_0000.pt").stat()
    assert len(project.settle("probes")) == 2
    assert ProbeDataset(project.root / "out").prompt_ids == [0, 1]
    assert (project.root / "out/self_forcing/prompt_0000.pt").stat().st_ino == first.st_ino
    demo.write_self_forcing(project.root / "self", 2, 2)
    assert project.settle("probes") == []


def test_the_sensor_follows_recorded_folders(project):
    same, folders = torch.nn.Identity(), ["runs/My-model.v2", "other"]
    recorders = [Recorder(project.root / one, {one: same}) for one in folders]
    project.configure(probes={"probes": {"recorded": folders, "output_root": "out"}})
    for prompt_id in range(2):
        for recorder in recorders:
            with recorder.prompt(prompt_id):
                same(torch.ones(1 + prompt_id, 3))
        assert [success for _, success in project.settle("probes")] == [True, True]
    dataset = ProbeDataset(project.root / "out", families="My-model.v2")
    assert [item["features"][folders[0]].shape[2] for item in dataset] == [1, 2]
    assert project.metadata("probes", "items", partition="My-model.v2|1")["roles"] == folders[0]
    assert project.check("probes", "manifest", "recordings_agree").passed
    assert project.status("probes")["state"] == "fresh"
    assert project.settle("probes") == []


def test_the_commands_work_is_found_and_a_fourth_family_needs_no_code(project, record, cli):
    record(0, 1)
    root = project.root
    cli("probe", "--self-root", root / "self", "--output-root", root / "out", "--max-prompts", 2)
    before = (root / "out/self_forcing/prompt_0001.pt").stat().st_ino
    fourth = {"root": "hy", "layout": "hy_worldplay", "layers": [53, 40, 26, 13], "variant": "x"}
    entry = {"self_root": "self", "output_root": "out", "families": {"mine": fourth}}
    project.configure(probes={"probes": entry})
    assert project.status("probes")["reasons"] == ["mine missing (not built yet): prompt 0, 1"]

    assert backfill(project, "--partitions", "1") == ["plan", "items", "items"]
    assert [key for key, one in shown(project).items() if one] == ["self_forcing|1", "mine|1"]
    assert project.execute("probes_publish").success  # by hand, it builds the rest
    assert set(shown(project).values()) == {"MATERIALIZED"}
    assert ProbeDataset(root / "out").families == ["self_forcing", "mine"]
    assert (root / "out/self_forcing/prompt_0001.pt").stat().st_ino == before
    assert project.status("probes")["state"] == "fresh"


def test_a_run_that_is_stopped_before_its_checks_is_resumed(project, record, monkeypatch):
    record(0)
    with monkeypatch.context() as patch:
        patch.setattr("tensorkiln.assets.probes.publish", lambda _: signal.raise_signal(2))
        assert "resume" in project.run("backfill", status=130).err
    assert backfill(project) == ["plan", "publish"]
    assert project.check("probes", "manifest", "every_item_good").passed


def test_a_touched_snapshot_builds_nothing_and_leaves_the_manifest_synced(project, record):
    [snapshot] = record(0)
    backfill(project)
    snapshot.touch()
    assert backfill(project) == ["plan", "publish"]
    assert backfill(project) == ["plan"]


def test_warnings_reach_the_terminal_on_every_backfill(project, record):
    project.configure(probes={"probes": ENTRY | {"steps": 3}})
    record(0)
    demo.write_self_forcing(project.root / "self", 1, 2)
    warning = "warning: hy_worldplay has 4 timesteps but 3 steps."
    for _ in range(2):
        said = project.run("backfill").err
        assert warning in said
        assert "waiting (no snapshot yet from hy_worldplay): prompt 1" in said
    assert warning in project.status("probes")["reasons"]


@pytest.mark.parametrize(
    ("families", "roles"),
    [
        (1, ROLES),
        (3, [f"layer {n}" for n in range(30)]),
        (2, [f"transformer_blocks.{n}.ff" for n in range(9)]),
    ],
)
def test_the_plots_legends_are_whole_and_cover_nothing(families, roles):
    places = product(range(families), [0], roles, range(2), range(2))
    columns = ["family", "prompt_id", "role", "chunk", "step"]
    figure = plot(pd.DataFrame(places, columns=columns).assign(**dict.fromkeys(MEASURES, 1.0)))
    figure.draw_without_rendering()
    boxes = [axes.get_legend().get_window_extent() for axes in figure.axes[:families]]
    for box in boxes:
        assert all(figure.bbox.contains(*corner) for corner in box.corners())
        assert box.count_overlaps([*boxes, *(axes.bbox for axes in figure.axes)]) == 1  # itself
