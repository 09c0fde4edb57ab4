"""`tensorkiln ui` for real: its daemon, its web server, and a browser."""

import json
import shutil
import socket
import sys
import urllib.request
from contextlib import contextmanager

import dagster as dg
import pytest
from playwright.sync_api import sync_playwright

from tensorkiln import Cache, KilnError
from tests.platform.processes import PATIENCE_SECONDS, started, wait_for
from tests.tiny import PROMPTS, assert_holds, write_prompts


@contextmanager
def serving(root, tmp_path, python=sys.executable):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["tensorkiln", "ui", "--project", root, "--port", port]
    with started(command, tmp_path / "ui.log", python) as ui:
        wait_for(lambda: "The UI is at" in ui.output or ui.process.poll() is not None, "the UI")
        assert ui.process.poll() is None, ui.output
        yield f"http://127.0.0.1:{port}"
        ui.process.terminate()
        assert ui.process.wait(120) == 0, ui.output
        wait_for(lambda: not ui.members(), "Dagster to stop")


def ask(address, query):
    body, headers = json.dumps({"query": query}).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{address}/graphql", body, headers)
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["data"]


def staleness(address, asset="cache", partition=None):
    query = f'{{ assetNodeOrError(assetKey: {{path: ["train", "{asset}"]}}) '
    query += f"{{ ... on AssetNode {{ staleStatus(partition: {json.dumps(partition)}) }} }} }}"
    return ask(address, query)["assetNodeOrError"]["staleStatus"]


def published(project, id):
    try:
        return id in Cache(project.root / "cache")
    except KilnError:
        return False


def idle(project):
    return all(run.is_finished for run in project.instance.get_runs())


def test_a_dropped_file_becomes_a_tensor_across_a_restart(project, train, tiny_model, tmp_path):
    with serving(project.root, tmp_path):
        wait_for(lambda: published(project, "fox") and idle(project), "the first version")
    write_prompts(project.root / "prompts/b.jsonl", {"x": "a yak"})
    with serving(project.root, tmp_path) as address:
        wait_for(lambda: published(project, "x") and idle(project), "the dropped file")
        assert staleness(address) == staleness(address, "shards", "0") == "FRESH"
        wait_for(lambda: "train_publish succeeded" in (tmp_path / "ui.log").read_text(), "the news")
        runs = [(run.job_name, run.status) for run in reversed(project.instance.get_runs())]
        assert runs == [
            (job, dg.DagsterRunStatus.SUCCESS) for job in ["train_plan", "train_publish"] * 2
        ]
        assert project.metadata("train", "cache")["encoded"] == 1

        (project.root / "prompts/cut.jsonl").write_text('{"id": "cut", "pro\n')
        wait_for(lambda: "cut.jsonl, line 1" in (tmp_path / "ui.log").read_text(), "the reason")
        (project.root / "prompts/cut.jsonl").unlink()

        train(max_length=99)
        wait_for(lambda: staleness(address) == "STALE", "the edited project file to show")
    assert_holds(Cache(project.root / "cache"), tiny_model(), PROMPTS | {"x": "a yak"})


@pytest.mark.skipif(not shutil.which("chromium"), reason="system program missing: chromium")
def test_materialize_all_in_a_new_project_then_a_checkpoint_flows_down(
    project, tuned, tiny_model, tmp_path
):
    tuned.save(1)
    path = project.root / "tensorkiln.yaml"
    path.write_text(path.read_text().replace("sensors:\n", "sensors:\n  running: false\n"))

    def release():
        found = project.instance.get_latest_materialization_event(dg.AssetKey(["train", "cache"]))
        return found and idle(project) and found.asset_materialization.metadata["release"].value

    with serving(project.root, tmp_path) as address, sync_playwright() as playwright:
        only_local = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[only_local]
        )
        page = browser.new_page(viewport={"width": 1500, "height": 900})
        page.set_default_timeout(PATIENCE_SECONDS * 250)
        page.goto(f"{address}/asset-groups")
        page.get_by_role("button", name="Materialize all").click()
        dialog = page.get_by_role("dialog")
        dialog.get_by_role("button", name="Launch").wait_for()
        for button in dialog.get_by_role("button", name="All", exact=True).all():
            button.click()
        dialog.get_by_role("button", name="Launch").click()
        assert wait_for(release, "the runs of the backfill") == "tuned: step-1"
        assert staleness(address) == "FRESH"

        page.goto(f"{address}/assets/train/encoder")
        page.get_by_text("The frozen model, the newest release of tuned").wait_for()
        page.goto(f"{address}/assets/tuned/converted?view=checks&checkDetail=tensors")
        page.get_by_text("Epoch step-1.").wait_for()
        browser.close()

        tuned.save(2)
        for name in ("tuned", "train"):
            place = 'repositoryName: "__repository__", repositoryLocationName: "tensorkiln"'
            sensor = f'{{{place}, sensorName: "{name}_sensor"}}'
            ask(address, f"mutation {{ startSensor(sensorSelector: {sensor}) {{ __typename }} }}")
        wait_for(lambda: release() == "tuned: step-2", "the new checkpoint to flow down")
        assert staleness(address) == staleness(address, "prompt_table") == "FRESH"
    assert all(run.is_success for run in project.instance.get_runs())
    assert_holds(Cache(project.root / "cache"), tiny_model(seed=2), PROMPTS)
