import pytest

from tensorkiln import TrainingSet
from tests.training.conftest import add, whole  # noqa: F401

PLAN, PUBLISH = ("mine_plan", True), ("mine_publish", True)


@pytest.mark.usefixtures("built")
def test_a_set_follows_its_folder(project, whole, monkeypatch):  # noqa: F811
    def configure(**changes):
        entry = {
            "pipeline": str(whole("sdxl")[1]),
            "data": "photos",
            "out": "set",
            "resolution": 64,
            "compute_dtype": "float32",
        }
        project.configure(training_sets={"mine": entry | changes})

    monkeypatch.chdir(project.root)
    add("a.png", "a fox"), add("b.png", "an owl", 1)
    configure()
    assert project.status("mine")["state"] == "missing"
    assert project.run("backfill").json["pipelines"]["mine"]["counts"]["encoded"] == 8
    assert (project.status("mine")["state"], project.settle("mine")) == ("fresh", [])
    assert project.check("mine", "text", "agrees_with_plain_pass").passed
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

    configure(resolution=32)
    assert project.settle("mine") == [("mine_plan", False)]
    assert "--rebuild" in project.status("mine")["remedy"]
    assert project.execute("mine_rebuild").success
    assert TrainingSet("set")["a"]["latents"].shape == (4, 4, 4)
