"""What the UI says of a check is what was done."""

from contextlib import ExitStack

import dagster as dg
import pytest

from tensorkiln import Cache
from tensorkiln.probes import demo
from tensorkiln.probes.write.checks import ITEM_CHECKS
from tensorkiln.store.format.folder import WORK, Folder
from tests.platform.processes import started, wait_for
from tests.tiny import PROMPTS, assert_holds, write_prompts


def test_a_check_that_compared_nothing_does_not_show_as_passed(project, train):
    train(fast_path="plain")
    project.run("backfill")
    check = project.check("train", "cache", "agrees_with_plain_pass")
    assert (check.passed, check.severity.value) == (False, "WARN")
    assert check.description.startswith("Not checked: no row of 4 shards was compared.")
    assert project.status("train")["state"] == "fresh"


def test_backfill_and_status_name_what_was_skipped(project, train):
    train(on_error="skip")
    (project.root / "prompts/b.jsonl").write_text('{"id": "y", "prompt": null}')
    for _ in range(2):
        assert "b.jsonl, line 1" in project.run("backfill").err
    status = project.status("train")
    assert status["state"] == "fresh"
    assert "b.jsonl, line 1" in status["reasons"][0]


@pytest.mark.usefixtures("built")
def test_a_run_that_is_executed_again_builds_the_edit(project, train, tiny_model):
    project.settle("train")
    [last] = project.instance.get_runs(limit=1)
    path = project.root / "tensorkiln.yaml"
    path.write_text(path.read_text().replace("quiet_seconds: 0", "quiet_seconds: 1"))
    write_prompts(project.root / "prompts/a.jsonl", edited := PROMPTS | {"fox": "a grey fox"})
    # The second is on the runs of version 0.1.0.
    assert project.execute(last.job_name, last.tags | {"tensorkiln/planned": "true"}).success
    assert_holds(Cache(project.root / "cache"), tiny_model(), edited)


@pytest.mark.usefixtures("built")
def test_another_model_is_told_in_words_and_undoing_it_heals_all(project, train, tiny_model):
    project.settle("train")
    train(model=str(tiny_model(seed=1)), max_length=99)
    assert project.settle("train") == [("train_plan", False)]
    assert not project.execute("train_publish").success
    said = project.check("train", "prompt_table", "same_model_and_recipe").description
    assert said.replace("\\", "").startswith(
        f"The cache was made with the model {tiny_model()}. The model is now {tiny_model(seed=1)}. "
        "Its max_length was 4096, is now 99. A rebuild would encode 7 prompts"
    )
    [seen] = project.instance.fetch_observations(dg.AssetKey(["train", "encoder"]), 1).records
    assert seen.asset_observation.metadata["model"].value == str(tiny_model(seed=1))

    train()
    assert project.settle("train") == [("train_plan", True), ("train_publish", True)]
    assert project.check("train", "prompt_table", "same_model_and_recipe").passed
    assert project.check("train", "cache", "every_id_present").passed


@pytest.mark.usefixtures("built")
def test_a_fresh_cache_shows_that_nothing_was_encoded(project, train):
    for count in (7, 0):
        assert project.execute("train_publish").success
        shown = project.metadata("train", "cache")
        assert (shown["encoded"], shown["added"]) == (count, count)


@pytest.mark.usefixtures("built")
@pytest.mark.parametrize("job", ["train_publish", "train_rebuild"])
def test_the_last_asset_alone_gives_the_shards_check_a_result(project, train, job):
    assert project.execute(job).success
    assert project.check("train", "shards", "agrees_with_plain_pass").passed


def test_the_manifest_alone_gives_the_items_checks_their_results(project):
    demo.write_self_forcing(project.root / "self", 0, 2)
    project.configure(probes={"probes": {"self_root": "self", "output_root": "out"}})
    assert project.execute("probes_publish").success
    assert all(project.check("probes", "items", name).passed for name in ITEM_CHECKS)


@pytest.mark.usefixtures("built")
@pytest.mark.parametrize("job", ["train_plan", "train_publish"])
def test_a_broken_file_shows_its_line_and_blames_no_model(project, train, job):
    project.settle("train")
    (broken := project.root / "prompts/b.jsonl").write_text('{"prompt": "a yak"}\n{"pro')
    assert not project.execute(job).success
    check = project.check("train", "prompt_table", "inputs_usable")
    assert not check.passed
    assert "b.jsonl, line 2" in check.description
    assert project.check("train", "prompt_table", "same_model_and_recipe").passed
    broken.unlink()
    assert project.execute(job).success
    assert project.check("train", "prompt_table", "inputs_usable").passed


def test_shards_show_as_they_finish(project, train, tmp_path):
    assert project.execute("train_plan").success
    command = ["tensorkiln", "backfill", "--project", project.root]

    def shown():
        return list(project.partitions("train_shards", "train", "shards").values())

    with ExitStack() as last_unit, started(command, tmp_path / "log") as family:
        assert last_unit.enter_context(
            Folder(project.root / "cache").storage.try_lease(f"{WORK}3.claim")
        )
        wait_for(lambda: "MATERIALIZED" in shown() or family.process.poll() is not None, "a shard")
        assert shown()[3] is None, family.output
        last_unit.close()
        assert family.process.wait(300) == 0, family.output
    assert shown() == ["MATERIALIZED"] * 4
