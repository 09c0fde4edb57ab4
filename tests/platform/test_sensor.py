"""The sensor's decisions, tick by tick, on a real instance. test_ui.py has the real daemon."""

import pytest

from tensorkiln import Cache
from tensorkiln.core.errors import KilnError
from tensorkiln.resources.torchrun import Torchrun
from tensorkiln.sensors import sources
from tensorkiln.store.claims import build_units
from tensorkiln.store.folder import Folder
from tensorkiln.store.plan import required_plan
from tests.store.toy import flip_bit
from tests.tiny import PROMPTS, assert_holds, write_prompts

PLAN, BUILD, PUBLISH = ("train_plan", True), ("train_build", True), ("train_publish", True)


@pytest.fixture(autouse=True)
def built(monkeypatch):
    """Builds in this process, to spare each run the start of torchrun. Lists the units built."""
    units = []

    def build(self, context, lease, pipeline, settings, chosen):
        units.extend(chosen)
        build_units(pipeline, settings, required_plan(Folder(settings.out)), chosen)

    monkeypatch.setattr(Torchrun, "build", build)
    return units


def test_new_touched_broken_mended_and_removed_files(project, train, tiny_model, built):
    assert project.settle("train") == [PLAN, BUILD]
    assert_holds(Cache(project.root / "cache"), tiny_model(), PROMPTS)
    assert project.settle("train") == []

    (project.root / "prompts/a.jsonl").touch()
    assert project.settle("train") == [PLAN, PUBLISH]
    assert built == [0, 1, 2, 3]

    (project.root / "prompts/b.jsonl").write_text(
        '{"id": "x", "prompt": "a yak"}\n{"id": "y", "pro'
    )
    assert project.settle("train") == [("train_plan", False)]
    assert project.settle("train") == []
    assert "b.jsonl, line 2" in project.status("train")["reasons"][0]
    assert_holds(Cache(project.root / "cache"), tiny_model(), PROMPTS)

    write_prompts(project.root / "prompts/b.jsonl", {"x": "a yak"})
    assert project.settle("train") == [PLAN, BUILD]
    assert built == [0, 1, 2, 3, 4]

    (project.root / "prompts/a.jsonl").unlink()
    assert project.settle("train") == [PLAN, PUBLISH]
    assert_holds(Cache(project.root / "cache"), tiny_model(), {"x": "a yak"})
    assert list(project.partitions("train_shards", "train", "shards")) == ["0", "4"]


def test_a_file_being_copied_is_left_until_it_is_quiet(project, train, monkeypatch):
    path = project.root / "tensorkiln.yaml"
    path.write_text(path.read_text().replace("quiet_seconds: 0", "quiet_seconds: 60"))
    clock = type("Clock", (), {"now": 0, "time": lambda self: self.now})()
    monkeypatch.setattr(sources, "time", clock)
    for clock.now in (0, 50, 100, 150):
        with (project.root / "prompts/b.txt").open("a") as file:
            file.write("more ")
        tick = project.tick("train")
        assert "quiet" in tick.skip_message
        assert tick.asset_events[0].asset_key.path == ["train", "prompt_files"]
    clock.now = 200
    assert not project.tick("train").run_requests
    clock.now = 211
    assert project.tick("train").run_requests[0].job_name == "train_plan"


def test_a_file_that_arrives_during_a_sequence_waits_for_the_next(project, train, tiny_model):
    [plan] = project.tick("train").run_requests
    project.launch(plan)
    write_prompts(project.root / "prompts/b.jsonl", {"x": "a yak"})
    assert project.settle("train") == [BUILD, PLAN, BUILD]
    assert_holds(Cache(project.root / "cache"), tiny_model(), PROMPTS | {"x": "a yak"})


def test_a_lost_run_is_asked_for_again_and_bad_luck_is_retried_twice(project, train, monkeypatch):
    def unlucky(*_):
        raise KilnError("No space left on device.")

    monkeypatch.setattr(Torchrun, "build", unlucky)
    assert project.tick("train").run_requests  # and the daemon dies before it launches this
    assert project.settle("train") == [PLAN, ("train_build", False)] * 2
    assert project.settle("train") == []


def test_a_plan_that_is_damaged_between_its_runs_is_not_built(project, train, tiny_model):
    project.launch(*project.tick("train").run_requests)
    [build] = project.tick("train").run_requests
    plan = project.root / "cache/.kiln/plan.arrow"
    flip_bit(plan, plan.read_bytes().index(b"an owl") + 3)
    assert project.launch(build).success
    assert_holds(Cache(project.root / "cache"), tiny_model(), PROMPTS)


def test_a_plan_that_is_damaged_before_the_next_tick_is_made_again(project, train, tiny_model):
    project.launch(*project.tick("train").run_requests)
    plan = project.root / "cache/.kiln/plan.arrow"
    flip_bit(plan, plan.read_bytes().index(b"an owl") + 3)
    project.settle("train")
    assert_holds(Cache(project.root / "cache"), tiny_model(), PROMPTS)
