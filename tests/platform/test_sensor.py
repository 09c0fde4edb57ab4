"""The sensor's decisions, tick by tick, on a real instance. test_ui.py has the real daemon."""

import shutil
import threading
from functools import partial
from unittest.mock import Mock

import pytest

from tensorkiln import Cache, ProbeDataset
from tensorkiln.assets import sources as assets_sources
from tensorkiln.core import settings
from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.fingerprint import stamp
from tensorkiln.probes import demo
from tensorkiln.probes.snapshots import sources as probe_sources
from tensorkiln.resources.torchrun import Torchrun
from tensorkiln.sensors import sources
from tests.tiny import PROMPTS, assert_holds, write_prompts
from tests.vision.helpers import MEDIA_FILES, MODEL

PLAN, PUBLISH = ("train_plan", True), ("train_publish", True)
pytestmark = pytest.mark.usefixtures("built")


def quiet_for(project, seconds):
    path = project.root / "tensorkiln.yaml"
    path.write_text(path.read_text().replace("quiet_seconds: 0", f"quiet_seconds: {seconds}"))


def test_new_touched_broken_mended_and_removed_files(project, train, tiny_model, built):
    assert project.settle("train") == [PLAN, PUBLISH]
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
    assert project.settle("train") == [PLAN, PUBLISH]
    assert built == [0, 1, 2, 3, 4]

    (project.root / "prompts/a.jsonl").unlink()
    assert project.settle("train") == [PLAN, PUBLISH]
    assert_holds(Cache(project.root / "cache"), tiny_model(), {"x": "a yak"})
    assert list(project.partitions("train_shards", "train", "shards")) == ["0", "4"]


class Clock:
    """For the sensor and its runs. It gives each file the time at which it was last written."""

    def __init__(self, monkeypatch):
        self.now, self._times, self.on_sleep = 1000, {}, lambda: None
        for module in (sources, assets_sources):
            monkeypatch.setattr(module, "time", self)
        for module in (assets_sources, settings, probe_sources):
            monkeypatch.setattr(module, "changed_at", lambda stamp: self._times.get(stamp, 0))

    def time(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.on_sleep()

    def wrote(self, path):
        self._times[stamp(path)] = self.now

    def append(self, path, text):
        with path.open("a") as file:
            file.write(text)
        self.wrote(path)


def test_a_file_being_copied_is_left_until_it_is_quiet(project, train, monkeypatch):
    quiet_for(project, 60)
    (project.root / "prompts/a.jsonl").unlink()
    clock = Clock(monkeypatch)
    for clock.now in (1000, 1050, 1100, 1150):
        clock.append(project.root / "prompts/b.txt", "more ")
        tick = project.tick("train")
        assert "quiet" in tick.skip_message
        assert tick.asset_events[0].asset_key.path == ["train", "prompt_files"]
    clock.now = 1200
    assert not project.tick("train").run_requests
    clock.now = 1211
    assert project.tick("train").run_requests[0].job_name == "train_plan"


def under_a_writer(project, name, clock, write):
    """The runs of ten minutes in which `write` is called at least once a minute."""
    runs, clock.on_sleep = [], write
    for _ in range(20):
        clock.sleep(30)
        runs += [project.launch(one).success for one in project.tick(name).run_requests]
    clock.on_sleep = lambda: None
    return runs


def test_quiet_files_are_taken_while_others_never_are(project, train, tiny_model, monkeypatch):
    folder, cache = project.root / "prompts", project.root / "cache"
    known = write_prompts(folder / "known.jsonl", {"k": "a kite"})
    gone = write_prompts(folder / "gone.jsonl", {"g": "a goat"})
    project.settle("train")
    quiet_for(project, 60)
    clock = Clock(monkeypatch)
    clock.wrote(write_prompts(folder / "b.jsonl", {"x": "a yak"}))
    gone.unlink()
    for path in (known, folder / "new.jsonl"):
        clock.append(path, f'{{"id": "{path.stem}", "prompt": "half')

    def write():
        for path in (known, folder / "new.jsonl"):
            clock.append(path, "!")

    assert under_a_writer(project, "train", clock, write) == [True, True]
    so_far = PROMPTS | {"k": "a kite", "x": "a yak"}
    assert_holds(Cache(cache), tiny_model(), so_far | {"g": "a goat"})
    assert project.status("train")["state"] != "fresh"

    for path in (known, folder / "new.jsonl"):
        path.write_text(path.read_text().replace("!", "") + '"}')
    project.tick("train")
    clock.now += 61
    assert project.settle("train") == [PLAN, PUBLISH]
    assert_holds(Cache(cache), tiny_model(), so_far | {"known": "half", "new": "half"})


def test_pictures_and_snapshots_that_are_being_written_are_left_out(project, monkeypatch):
    pictures = shutil.copytree(MEDIA_FILES, project.root / "media")
    demo.write_self_forcing(project.root / "self", 0, 2)
    busy = [pictures / "half.png", demo.write_self_forcing(project.root / "self", 1, 2)]
    entry = {"model": str(MODEL), "media": "media", "out": "cache", "video_min_pixels": 4096}
    probes = {"probes": {"self_root": "self", "output_root": "out"}}
    project.configure(media={"pics": entry}, probes=probes)
    quiet_for(project, 60)
    clock = Clock(monkeypatch)
    for name, path in zip(("pics", "probes"), busy, strict=True):
        write = partial(clock.append, path, "half")
        assert under_a_writer(project, name, clock, write) == [True, True]
    assert set(Cache(project.root / "cache")) == {path.name for path in MEDIA_FILES.iterdir()}
    assert ProbeDataset(project.root / "out").prompt_ids == [0]


def test_a_model_that_is_being_copied_holds_everything(project, train, tiny_model, monkeypatch):
    model = shutil.copytree(tiny_model(), project.root / "model")
    train(model="model")
    quiet_for(project, 60)
    clock = Clock(monkeypatch)
    write = partial(clock.append, model / "model.safetensors", "more")
    assert under_a_writer(project, "train", clock, write) == []


def test_a_listing_that_outlasts_a_tick_is_taken_by_a_later_one(project, train, monkeypatch):
    listed, calls, real = threading.Event(), [], sources._look

    def slow(group):
        calls.append(group)
        listed.wait()
        return real(group)

    monkeypatch.setattr(sources, "_look", slow)
    with monkeypatch.context() as patch:
        patch.setattr(sources, "_LOOK_SECONDS", 0.2)
        for _ in range(3):
            assert "still being listed" in project.tick("train").skip_message
    listed.set()
    assert project.tick("train").run_requests[0].job_name == "train_plan"
    assert len(calls) == 1


def test_a_file_that_arrives_between_two_runs_is_not_lost(project, train, tiny_model, built):
    project.launch(*project.tick("train").run_requests)
    write_prompts(project.root / "prompts/b.jsonl", {"x": "a yak"})
    assert project.settle("train") == [PUBLISH, PLAN, PUBLISH]
    assert_holds(Cache(project.root / "cache"), tiny_model(), PROMPTS | {"x": "a yak"})
    assert len(built) == len(set(built))


def test_bad_luck_is_retried_twice_within_the_run(project, train, monkeypatch):
    unlucky = Mock(side_effect=KilnError("No space left on device."))
    monkeypatch.setattr(Torchrun, "build", unlucky)
    [lost] = project.tick("train").run_requests  # and the daemon dies before it launches this
    assert project.tick("train").run_requests[0].run_key == lost.run_key
    assert project.settle("train") == [PLAN, ("train_publish", False)]
    assert unlucky.call_count == 3
    assert project.settle("train") == []


@pytest.mark.parametrize("job", ["train_plan", "train_publish"])
@pytest.mark.parametrize(("ending", "launches"), [("failed", 3), ("canceled", 1)])
def test_a_killed_run_is_launched_twice_more_and_a_terminated_one_never(
    project, train, job, ending, launches
):
    keys = []
    while requests := project.tick("train").run_requests:
        [request] = requests
        if request.job_name != job:
            project.launch(request)
            continue
        keys.append(request.run_key)
        definition = project.definitions.resolve_job_def(job)
        run = project.instance.create_run_for_job(definition, tags=request.tags)
        getattr(project.instance, f"report_run_{ending}")(run)
        assert len(keys) < 9
    assert len(set(keys)) == len(keys) == launches


def test_what_a_backfill_has_done_starts_no_run(project, train):
    project.run("backfill")
    tick = project.tick("train")
    assert (tick.run_requests, tick.asset_events) == ([], [])


def test_a_plan_made_by_another_run_starts_nothing(project, train):
    project.settle("train")
    assert project.execute("train_plan").success
    assert project.execute("train_rebuild").success
    assert project.settle("train") == []


def test_setting_rebuild_to_auto_starts_what_was_refused(project, train, tiny_model):
    project.settle("train")
    train(model=str(tiny_model(seed=1)))
    assert project.settle("train") == [("train_plan", False)]
    train(model=str(tiny_model(seed=1)), rebuild="auto")
    assert project.settle("train") == [PLAN, PUBLISH]
    assert_holds(Cache(project.root / "cache"), tiny_model(seed=1), PROMPTS)


def test_other_compute_settings_start_only_what_failed(project, train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Torchrun, "build", Mock(side_effect=InputError("There is no GPU.")))
        train(device="cuda")
        assert project.settle("train") == [PLAN, ("train_publish", False)]
    train(device="cpu")
    assert project.settle("train") == [PUBLISH]
    train(device="cpu", compute={"restarts": 1})
    assert project.settle("train") == []


def test_an_edit_that_only_the_runs_have_loaded_starts_no_loop(project, train):
    """A run reads the project file anew. A deployment's sensor does so only when reloaded."""
    loaded = project.definitions
    train(max_length=99)
    jobs = []
    while requests := project.tick("train", loaded).run_requests:
        jobs.append((requests[0].job_name, project.launch(*requests).success))
        assert len(jobs) < 6
    assert jobs == [PLAN, PUBLISH, PLAN]
    assert "Reload" in project.tick("train", loaded).skip_message
    assert project.settle("train") == []


def test_a_folder_that_was_away_only_during_the_plan_is_planned_again(project, train):
    [request] = project.tick("train").run_requests
    away = (project.root / "prompts").rename(project.root / "away")
    assert not project.launch(request).success
    away.rename(project.root / "prompts")
    assert project.settle("train") == [PLAN, PUBLISH]


def test_a_run_that_was_made_and_never_submitted_is_asked_for_again(project, train):
    [lost] = project.tick("train").run_requests
    job = project.definitions.resolve_job_def(lost.job_name)
    project.instance.create_run_for_job(job, tags=lost.tags)
    assert project.settle("train") == [PLAN, PUBLISH]


def test_a_run_does_not_keep_the_pool_for_a_writer_that_never_stops(project, train, monkeypatch):
    project.launch(*project.tick("train").run_requests)
    quiet_for(project, 60)
    clock, only = Clock(monkeypatch), project.root / "prompts/a.jsonl"

    def write():
        assert clock.now < 2000, "the run waits for ever"
        clock.append(only, "\n")

    clock.on_sleep = write
    write()
    assert project.settle("train") == [("train_publish", False)]
    assert (
        "still being written" in project.check("train", "prompt_table", "inputs_usable").description
    )
    clock.now += 61
    assert project.settle("train") == [PLAN, PUBLISH]


def test_a_fixed_number_of_prompts_waits_for_every_snapshot(project, monkeypatch):
    demo.write_self_forcing(project.root / "self", 0, 2)
    busy = demo.write_self_forcing(project.root / "self", 1, 2)
    entry = {"self_root": "self", "output_root": "out", "max_prompts": 2}
    project.configure(probes={"probes": entry})
    quiet_for(project, 60)
    clock = Clock(monkeypatch)
    assert under_a_writer(project, "probes", clock, partial(clock.append, busy, "half")) == []


def test_a_plan_that_is_damaged_between_its_runs_is_not_built(project, train, tiny_model):
    project.launch(*project.tick("train").run_requests)
    [build] = project.tick("train").run_requests
    for segment in project.root.glob("cache/.kiln/scratch/*"):
        segment.write_bytes(segment.read_bytes().replace(b"an owl", b"an nwl"))
    assert project.launch(build).success
    assert_holds(Cache(project.root / "cache"), tiny_model(), PROMPTS)


def test_a_plan_that_is_damaged_before_the_next_tick_is_made_again(project, train, tiny_model):
    project.launch(*project.tick("train").run_requests)
    for segment in project.root.glob("cache/.kiln/scratch/*"):
        segment.write_bytes(segment.read_bytes().replace(b"an owl", b"an nwl"))
    project.settle("train")
    assert_holds(Cache(project.root / "cache"), tiny_model(), PROMPTS)


def test_an_unmounted_volume_removes_nothing(project, train, tiny_model):
    volume, away = project.root / "volume", project.root / "away"
    write_prompts(volume / "b.jsonl", {"x": "a yak"})
    (project.root / "prompts/linked").symlink_to(volume)
    project.settle("train")

    volume.rename(away)
    assert "prompts/linked: this link" in project.tick("train").skip_message
    assert project.settle("train") == []

    train(on_error="skip")
    write_prompts(project.root / "prompts/c.jsonl", {"y": "a gnu"})
    assert project.settle("train") == [PLAN, PUBLISH]
    everything = PROMPTS | {"x": "a yak", "y": "a gnu"}
    assert_holds(Cache(project.root / "cache"), tiny_model(), everything)

    (project.root / "prompts/linked").unlink()
    project.settle("train")
    assert_holds(Cache(project.root / "cache"), tiny_model(), PROMPTS | {"y": "a gnu"})
