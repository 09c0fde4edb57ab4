import shutil
import signal
import subprocess
import sys
import warnings

import dagster as dg
import pytest

from tensorkiln import Cache
from tests.tiny import PROMPTS, assert_holds, write_prompts


def backfill(project, *arguments, status=0):
    return project.run("backfill", *arguments, status=status).json["pipelines"]["train"]


def test_ranges_two_ranks_and_what_the_ui_is_told(project, train, tiny_model):
    train(compute={"processes": 2})
    assert project.status("train")["state"] == "missing"
    assert project.run("backfill", "--dry-run").json["pipelines"]["train"]["counts"]["encoded"] == 7
    assert not (project.root / "cache").exists()
    assert "is reversed" in project.run("backfill", "--partitions", "2...1", status=2).err

    assert backfill(project, "--partitions", "1...3")["counts"]["encoded"] == 5
    built = dict.fromkeys("123", "MATERIALIZED")
    assert project.partitions("train_shards", "train", "shards") == {"0": None, **built}
    assert not (project.root / "cache/index.json").exists()
    assert [project.metadata("train", "shards", partition=key)["encoded"] for key in "23"] == [2, 1]

    train()
    assert backfill(project)["counts"]["encoded"] == 2
    cache = Cache(project.root / "cache")
    assert_holds(cache, tiny_model(), PROMPTS)
    assert project.metadata("train", "cache")["version"] == cache.version
    table = project.metadata("train", "prompt_table")
    assert table["tokens"] == sum(len(cache.get(id)) for id in cache)
    assert sum(record.data["rows"] for record in table["lengths"].records) == 7
    assert table["preview"].records[1].data["prompt"] == PROMPTS["cat"]
    assert project.check("train", "cache", "every_id_present").passed
    agreement = project.check("train", "cache", "agrees_with_plain_pass")
    assert 0 < agreement.metadata["figure"].value < agreement.metadata["limit"].value
    shown = [project.metadata("train", "shards", partition=key) for key in "0123"]
    errors = [shard.get("error_against_plain_pass", 0) for shard in shown]
    assert agreement.metadata["figure"].value == max(errors)

    assert len(backfill(project)["runs"]) == 1
    assert project.status("train")["state"] == "fresh"


def test_the_files_are_the_truth(project, train, cli, tiny_model):
    paths = ["--prompts", project.root / "prompts", "--out", project.root / "cache"]
    cli("embed", "--model", tiny_model(), *paths, "--shard-size", 2)
    assert project.status("train")["state"] == "fresh"
    assert backfill(project)["counts"]["encoded"] == 0
    shutil.rmtree(project.root / ".tensorkiln")
    assert backfill(project)["counts"]["encoded"] == 0
    assert set(project.partitions("train_shards", "train", "shards").values()) == {"MATERIALIZED"}

    lost = min((project.root / "cache").glob("*.safetensors"))
    lost.unlink()
    assert f"{lost.name} is missing" in project.status("train")["reasons"]
    # What Materialize on the cache alone does.
    assert project.execute("train_publish").success
    assert_holds(Cache(project.root / "cache"), tiny_model(), PROMPTS)


def test_costly_changes_need_a_decision(project, train, cli, tiny_model):
    extra = write_prompts(project.root / "prompts/b.jsonl", {"x": "a yak", "y": "an elk"})
    paths = ["--prompts", project.root / "prompts", "--out", project.root / "cache"]
    cli("embed", "--model", tiny_model(), *paths)
    version = Cache(project.root / "cache").version

    extra.unlink()
    train(max_removed=1)
    assert "b.jsonl: 2 ids" in backfill(project, status=1)["errors"][0]
    assert project.status("train")["state"] == "blocked"

    train(model=str(tiny_model(seed=1)))
    status = project.status("train")
    assert status["state"] == "stale"
    assert any(reason.startswith("weights: was") for reason in status["reasons"])
    assert "encode 7 prompts" in status["reasons"][-1]
    assert "--rebuild" in status["remedy"]
    assert project.settle("train") == [("train_plan", False)]
    check = project.check("train", "prompt_table", "same_model_and_recipe")
    assert not check.passed
    assert "would encode 7 prompts" in check.description
    assert Cache(project.root / "cache").version == version

    assert project.execute("train_rebuild").success
    assert_holds(Cache(project.root / "cache"), tiny_model(seed=1), PROMPTS)
    assert_holds(
        Cache(project.root / "cache", version),
        tiny_model(),
        PROMPTS | {"x": "a yak", "y": "an elk"},
    )

    train()
    assert backfill(project, "--rebuild")["counts"]["encoded"] == 0


def test_one_failing_pipeline_fails_the_command_and_spares_the_rest(project, cli, tiny_model):
    prompts = write_prompts(project.root / "a.jsonl", PROMPTS)
    with prompts.open("a") as file:
        file.write("{not JSON\n")
    entry = {"model": str(tiny_model()), "prompts": "a.jsonl"}
    lenient = entry | {"out": "lenient", "on_error": "skip"}
    project.configure(embeddings={"a_strict": entry | {"out": "strict"}, "lenient": lenient})
    flags = ["--prompts", prompts, "--out", project.root / "lenient", "--on-error", "skip"]
    cli("embed", "--model", tiny_model(), *flags)
    run = project.run("backfill", status=1)
    assert "a.jsonl, line 7" in run.err
    assert "Traceback" not in run.err
    assert [one["success"] for one in run.json["pipelines"].values()] == [False, True]
    skipped = project.check("lenient", "cache", "no_rows_skipped")
    assert (skipped.passed, skipped.severity) == (False, dg.AssetCheckSeverity.WARN)
    assert "line 7" in skipped.metadata["offenders"].records[0].data["offender"]
    assert "Did you mean lenient?" in project.run("status", "lenint", status=2).err


def test_an_existing_dagster_home_is_respected(project, train, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}")
    monkeypatch.setenv("DAGSTER_HOME", str(home))
    project.run("backfill", "--partitions", "9", status=2)
    assert len(dg.DagsterInstance.from_config(str(home)).get_runs()) == 1
    assert not (project.root / ".tensorkiln/dagster").exists()


def test_definitions_merge_into_a_deployment(project, train):
    @dg.asset(deps=[dg.AssetKey(["train", "cache"])])
    def trained_model(): ...

    own = dg.Definitions([trained_model], executor=dg.multiprocess_executor)
    merged = dg.Definitions.merge(own, project.definitions)
    dg.Definitions.validate_loadable(merged)
    specs = {spec.key.path[-1]: spec for spec in project.definitions.resolve_all_asset_specs()}
    assert set(specs) == {"prompt_files", "encoder", "prompt_table", "shards", "cache"}
    assert all(spec.description and spec.kinds for spec in specs.values())
    assert all(specs[name].code_version for name in ("prompt_table", "shards", "cache"))


def test_loading_the_definitions_imports_no_torch(project, train):
    program = (
        "import sys, tensorkiln.workspace; print({'torch', 'transformers'} & set(sys.modules))"
    )
    environment = {"TENSORKILN_PROJECT": str(project.root)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"set()\n"


def test_a_failure_outside_any_step_is_told_as_it_is(project, train):
    project.instance.get_runs()
    (project.root / ".tensorkiln/runs").write_text("not a folder")
    assert ".tensorkiln/runs" in backfill(project, status=1)["errors"][0]


def test_a_dry_run_fails_where_the_backfill_would(project, train, cli, tiny_model):
    paths = ["--prompts", project.root / "prompts", "--out", project.root / "cache"]
    cli("embed", "--model", tiny_model(seed=1), *paths)
    shown = project.run("backfill", "--dry-run", status=1).json["pipelines"]["train"]
    assert f"model: was '{tiny_model(seed=1)}', is now '{tiny_model()}'" in shown["reasons"]
    project.run("backfill", "--dry-run", "--rebuild")


def test_the_definitions_load_without_a_warning(project, train):
    with warnings.catch_warnings(action="error", category=dg.BetaWarning):
        assert project.definitions.resolve_job_def("train_build")


def test_remedies_work_where_they_are_printed(project, train, cli, monkeypatch):
    monkeypatch.chdir(project.root.parent)
    assert "backfill train --project 'my project'" in cli("status", "--project", project.root).out
    (project.root / "prompts/b.jsonl").write_text('{"id": "x", "prompt": null}')
    hint = "--on-error is the key on_error"
    assert hint in cli("status", "--project", project.root).out
    assert hint in backfill(project, status=1)["errors"][0]


def test_a_backfill_in_the_background_still_heeds_sigterm_after_a_run(project, train, cli):
    train()
    # A shell starts background jobs with SIGINT ignored.
    handlers = {signal.SIGINT: signal.SIG_IGN, signal.SIGTERM: signal.default_int_handler}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        cli("backfill", "--project", project.root)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@pytest.mark.parametrize("given", ["", "1...", "...2", "1...2...3"])
def test_a_range_with_an_end_missing_is_refused(project, train, given):
    assert "neither one key nor" in project.run("backfill", f"--partitions={given}", status=2).err
