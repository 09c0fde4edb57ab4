"""A release as a cache's model."""

import shutil

import dagster as dg
import pytest

from tensorkiln import Cache
from tests.tiny import PROMPTS, assert_holds

pytestmark = pytest.mark.usefixtures("built")


def backfill(project, *arguments, status=0):
    return project.run("backfill", *arguments, status=status).json["pipelines"]


def assert_is_of(project, step):
    """Against transformers on the release, which is in turn held against what was saved."""
    assert_holds(Cache(project.root / "cache"), project.root / f"releases/step-{step}", PROMPTS)
    assert project.metadata("train", "cache")["release"] == f"tuned: step-{step}"


def test_one_backfill_builds_what_is_needed_in_order(project, tuned, tiny_model):
    tuned.save(1)
    status = project.status("train")
    assert (status["state"], status["reasons"][0][:15]) == ("missing", "waits for tuned")
    project.run("backfill", "--dry-run")
    assert list(backfill(project, "train")) == ["tuned", "train"]
    assert_is_of(project, 1)
    assert_holds(Cache(project.root / "cache"), tiny_model(seed=1), PROMPTS)
    assert project.run("status").json["fresh"]
    assert [len(one["runs"]) for one in backfill(project).values()] == [1, 1]

    tuned.save(2)
    status = project.status("train")
    assert (status["state"], status["reasons"][0][:15]) == ("stale", "waits for tuned")
    assert list(backfill(project, "tuned")) == ["tuned"]
    status = project.status("train")
    assert (status["state"], status["remedy"]) == ("stale", "tensorkiln backfill train")
    project.run("backfill", "--dry-run")
    assert backfill(project)["train"]["counts"]["encoded"] == 7
    assert_is_of(project, 2)
    with pytest.raises(AssertionError):
        assert_holds(Cache(project.root / "cache"), tiny_model(seed=1), PROMPTS)


def test_the_graph_has_the_edge(project, tuned):
    dg.Definitions.validate_loadable(project.definitions)
    specs = {
        spec.key.to_user_string(): spec for spec in project.definitions.resolve_all_asset_specs()
    }
    assert [dep.asset_key.path for dep in specs["train/encoder"].deps] == [["tuned", "converted"]]
    assert "the newest release of tuned" in specs["train/encoder"].description


@pytest.mark.parametrize("epoch", [None, 1])
def test_only_a_plan_that_follows_the_newest_release_depends_on_all(project, tuned, epoch):
    tuned.configure(model={"release": "tuned", "epoch": epoch})
    table = project.definitions.resolve_asset_graph().get(dg.AssetKey(["train", "prompt_table"]))
    assert (dg.AssetKey(["tuned", "converted"]) in table.parent_keys) == (epoch is None)


def test_a_cache_waits_for_a_series_that_cannot_be_read(project, tuned):
    (project.root / "run").rmdir()
    status = project.status("train")
    assert (status["state"], status["reasons"][0][:15]) == ("blocked", "waits for tuned")


def test_by_default_a_new_release_needs_a_decision(project, tuned):
    tuned.configure(rebuild="ask")
    tuned.save(1)
    project.run("backfill", "--dry-run")
    backfill(project)
    tuned.save(2)
    assert "--rebuild" in project.status("train")["remedy"]
    project.run("backfill", "--dry-run", status=1)
    project.run("backfill", "--dry-run", "--rebuild")
    assert "releases/step-2" in backfill(project, status=1)["train"]["errors"][0]
    assert_is_of(project, 1)
    backfill(project, "--rebuild")
    assert_is_of(project, 2)


def test_a_pinned_epoch_stays(project, tuned):
    tuned.configure(model={"release": "tuned", "epoch": 2})
    tuned.save(1)
    assert "waits for tuned: it needs epoch 2" in backfill(project, status=1)["train"]["errors"][0]
    assert project.status("train")["state"] == "blocked"
    tuned.save(2)
    backfill(project)
    tuned.save(3)
    assert project.status("train")["state"] == "fresh"
    assert backfill(project)["train"]["counts"]["encoded"] == 0
    assert_is_of(project, 2)


def test_a_failure_holds_back_only_what_lies_downstream(project, tuned, tiny_model):
    other = {"model": str(tiny_model()), "prompts": "prompts", "out": "other"}
    tuned.configure(others={"unrelated": other})
    tuned.save(1, spoiled=True)
    done = backfill(project, status=1)
    assert {name: one["success"] for name, one in done.items()} == {
        "tuned": False,
        "train": False,
        "unrelated": True,
    }
    assert (done["train"]["runs"], done["train"]["errors"][0][:15]) == ([], "waits for tuned")
    assert project.status("train")["state"] == "blocked"
    assert not project.execute("train_publish").success
    assert not (project.root / "cache/index.json").exists()


def test_a_refused_epoch_is_passed_over_and_a_damaged_release_is_not(project, tuned):
    for step in (1, 2, 3):
        tuned.save(step, spoiled=step == 3)
    assert backfill(project, status=1)["train"]["success"]
    assert_is_of(project, 2)

    shutil.rmtree(project.root / "run/step-2")
    weights = project.root / "releases/step-2/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    assert backfill(project, "train", status=1)["train"]["errors"][0].startswith("waits for tuned")
    assert not project.execute("train_plan").success  # by hand, it does not wait
    assert "waits for tuned" in project.check("train", "prompt_table", "inputs_usable").description


def test_the_sensors_take_a_checkpoint_down_to_the_cache(project, tuned, built):
    tuned.save(1)
    tuned.save(2)
    assert project.tick("train").skip_message == "It waits for tuned."
    for _ in range(2):
        project.launch(*project.tick("tuned").run_requests)
    assert (project.root / "releases/step-1").exists()
    assert project.settle("train") == []  # it would only be built again
    project.settle("tuned")
    assert project.settle("train") == [("train_plan", True), ("train_publish", True)]
    assert_is_of(project, 2)
    assert built == [0]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"model": {"release": "tunde"}}, "no entry 'tunde'. Did you mean tuned?"),
        ({"model": {"release": "train"}}, "a cycle: train needs train"),
        ({"model": {"relase": "tuned"}}, "Did you mean release?"),
        ({"model": {"release": "tuned", "epoch": -1}}, "greater than or equal to 0"),
        ({"model": 7}, "Put it in quotes"),
        ({"rebuild": "always"}, "'ask' or 'auto'"),
    ],
)
def test_a_wrong_reference_is_refused_on_loading(project, tuned, changes, said):
    tuned.configure(**changes)
    error = project.run("status", status=2).err
    assert said in error
    assert "embeddings.train" in error


def test_a_cache_is_no_release(project, tuned):
    tuned.configure(others={"other": {"model": {"release": "train"}, "prompts": "p", "out": "o"}})
    assert "checkpoints has no entry 'train'. It has 'tuned'" in project.run("status", status=2).err


def test_two_caches_that_name_each_other_are_a_cycle(project, tuned):
    other = {"model": {"release": "train"}, "prompts": "prompts", "out": "other"}
    tuned.configure(model={"release": "other"}, others={"other": other})
    assert "needs other needs" in project.run("status", status=2).err.replace("train", "other")
