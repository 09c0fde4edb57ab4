from pathlib import Path

import pytest

from tensorkiln import TrainingSet
from tensorkiln.assets import group
from tensorkiln.core.errors import InputError
from tensorkiln.resources.torchrun import Torchrun
from tests.training.conftest import add, whole  # noqa: F401

PLAN, PUBLISH = ("mine_plan", True), ("mine_publish", True)
CACHES = "text", "latents"
pytestmark = pytest.mark.usefixtures("built")


@pytest.fixture
def configure(project, whole, monkeypatch):  # noqa: F811
    def write(family="sd", **changes):
        entry = {"pipeline": str(whole(family)[1]), "data": "photos", "out": "set"}
        entry |= {"resolution": 64, "compute_dtype": "float32"}
        project.configure(training_sets={"mine": entry | changes})

    monkeypatch.chdir(project.root)
    add("a.png", "a fox"), add("b.png", "an owl", 1)
    return write


def failed_checks(project):
    names = ("same_model_and_recipe", "pictures_and_captions_match", "inputs_usable")
    found = {name: project.check("mine", "sample_table", name) for name in names}
    return {name: one.severity.value for name, one in found.items() if not one.passed}


def test_a_set_follows_its_folder(project, configure):
    configure("sdxl")
    assert project.status("mine")["state"] == "missing"
    assert project.run("backfill").json["pipelines"]["mine"]["counts"]["encoded"] == 8
    assert (project.status("mine")["state"], project.settle("mine")) == ("fresh", [])
    text, latents = (project.check("mine", one, "agrees_with_plain_pass") for one in CACHES)
    assert text.passed
    assert "of 2 shards" in text.description
    assert "of 1 shard" in latents.description
    assert project.metadata("mine", "latents")["dagster/row_count"] == 2
    preview = project.metadata("mine", "sample_table")["preview"].records
    assert [record.data["caption"] for record in preview] == ["a fox", "an owl"]
    graph = project.definitions.resolve_asset_graph()
    [parents] = [
        graph.get(key).parent_keys for key in graph.get_all_asset_keys() if key.path[1] == "set"
    ]
    assert {"latents", "text"} < {key.path[1] for key in parents}

    add("c.png", seed=2)
    assert project.settle("mine") == [("mine_plan", False)]
    assert not project.check("mine", "sample_table", "pictures_and_captions_match").passed
    assert project.status("mine")["state"] == "blocked"
    add("c.png", "a hen", 2)
    assert project.settle("mine") == [PLAN, PUBLISH]
    assert list(TrainingSet("set")) == ["a", "b", "c"]
    assert project.metadata("mine", "latents")["encoded"] == 1

    configure("sdxl", resolution=32)
    assert project.settle("mine") == [("mine_plan", False)]
    assert failed_checks(project)["same_model_and_recipe"] == "ERROR"
    assert "--rebuild" in project.status("mine")["remedy"]
    assert project.execute("mine_rebuild").success
    assert TrainingSet("set")["a"]["latents"].shape == (4, 4, 4)


def test_a_run_without_a_plan_fails_the_check_that_is_at_fault(project, configure):
    configure(on_error="skip")
    add("c.png", seed=2)
    assert project.execute("mine_publish").success
    assert failed_checks(project) == {"pictures_and_captions_match": "WARN"}
    assert not project.check("mine", "set", "no_rows_skipped").passed

    configure(on_error="skip", resolution=32)
    assert not project.execute("mine_publish").success
    assert failed_checks(project).keys() == {"pictures_and_captions_match", "same_model_and_recipe"}

    configure()
    assert not project.execute("mine_publish").success
    assert failed_checks(project)["pictures_and_captions_match"] == "ERROR"
    assert "same_model_and_recipe" not in failed_checks(project)


def test_one_cache_does_not_hide_the_bad_input_of_another(project, configure, monkeypatch):
    def fail_first(*_):
        monkeypatch.setattr(Torchrun, "build", build)
        raise InputError("a.png cannot be decoded")

    configure()
    build = Torchrun.build
    monkeypatch.setattr(Torchrun, "build", fail_first)
    assert not project.execute("mine_publish").success
    assert "cannot be decoded" in project.check("mine", "sample_table", "inputs_usable").description


def test_a_caption_that_changes_during_a_run_is_built_once_it_is_quiet(
    project, configure, monkeypatch
):
    def wait(*_):
        waits.append(None)
        if len(waits) == 4:  # after the plan and both caches
            Path("photos/a.txt").write_text("a grey fox")

    configure()
    waits = []
    monkeypatch.setattr(group, "await_quiet", wait)
    for _ in range(2):
        assert project.launch(*project.tick("mine").run_requests).success
    assert len(waits) == 4
    assert project.status("mine")["state"] == "fresh"
    assert project.settle("mine") == [PLAN, PUBLISH]  # for the caches to show as synced
