"""What a run finds in its folder, and what it leaves there."""

import errno
import os
import re
import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest

from tensorkiln import Cache, KilnError
from tensorkiln.core.errors import InputError
from tensorkiln.core.files import locks
from tensorkiln.core.progress import forwarding_log
from tensorkiln.store.status import cache_status
from tensorkiln.store.update import writing
from tensorkiln.store.write import planner
from tests.store.toy import Toy, contents, flip_bit, place_of

ROWS = {"a": "ant", "b": "bear", "c": "camel"}


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_folder_of_other_files_is_refused(local_toy, dry_run):
    local_toy.root.mkdir()
    (local_toy.root / "model.safetensors").write_text("mine")
    with pytest.raises(InputError, match=r"holds other files \('model.safetensors'\)"):
        local_toy.update(ROWS, dry_run=dry_run)
    assert os.listdir(local_toy.root) == ["model.safetensors"]


def test_a_new_volume_counts_as_empty_and_a_cache_may_gain_neighbours(local_toy):
    (local_toy.root / "lost+found").mkdir(parents=True)
    (local_toy.root / ".gitignore").touch()
    local_toy.update(ROWS)
    (local_toy.root / "README.md").touch()
    local_toy.update(ROWS | {"d": "deer"})
    local_toy.assert_holds(ROWS | {"d": "deer"})


def test_a_first_run_that_cannot_plan_leaves_nothing(tmp_path):
    (tmp_path / "mine").mkdir()
    for root in (tmp_path / "mine", tmp_path / "mine/new/cache"):
        with pytest.raises(InputError, match="unmeasurable"):
            Toy(root).update({"a": "?ant"})
        assert list(tmp_path.rglob("*")) == [tmp_path / "mine"]


def test_a_later_run_that_cannot_plan_takes_nothing_away(toy):
    toy.update(ROWS)
    with pytest.raises(InputError, match="unmeasurable"):
        toy.update({"a": "?ant"})
    toy.assert_holds(ROWS)


def test_a_writer_that_waited_for_a_failed_first_run_holds_the_real_lock(local_toy):
    entered, done, waiting = threading.Event(), threading.Event(), threading.Event()

    def wait_then_hold():
        with writing(local_toy.folder):
            entered.set()
            done.wait()

    def fail(*_):
        waiter.start()
        waiting.wait()
        raise KilnError("no plan")

    waiter = threading.Thread(target=wait_then_hold, daemon=True)
    local_toy.pipeline = replace(local_toy.pipeline, inspect=fail)
    with forwarding_log(lambda *_: waiting.set()), pytest.raises(KilnError, match="no plan"):
        local_toy.update(ROWS)
    entered.wait()
    try:
        assert f"process {os.getpid()}" in (local_toy.root / ".kiln/lock").read_text()
    finally:
        done.set()


def zero(path):
    path.write_bytes(bytes(len(path.read_bytes())))


def test_a_zeroed_shard_is_named_by_the_reader_and_built_again(toy):
    toy.update(ROWS)
    path, _ = place_of(toy.root, "a")
    zero(path)
    with pytest.raises(KilnError, match=f"{path.name} fails its checksum"):
        Cache(toy.root).get("a")
    assert not Cache(toy.root, verify=False).get("a").any()
    assert (
        f"{path.name} is damaged" in cache_status("toy", toy.pipeline, toy.settings(ROWS)).reasons
    )
    toy.update(ROWS)
    assert sorted(toy.encoded) == ["ant", "bear"]
    toy.assert_holds(ROWS)


def test_a_zeroed_shard_of_removed_rows_is_never_used_again(toy):
    toy.update(ROWS)
    path, _ = place_of(toy.root, "c")
    toy.update({"a": "ant"})
    zero(path)
    toy.update({"a": "ant", "d": "deer"})
    toy.update(ROWS)
    toy.assert_holds(ROWS)


def test_a_touched_shard_is_still_sound(toy):
    toy.update(ROWS)
    shard, _ = place_of(toy.root, "a")
    shard.write_bytes(shard.read_bytes())
    assert toy.update(ROWS)["shards"] == 0


@pytest.mark.parametrize("part", ["head", "plan", "inventory", "versions/"])
@pytest.mark.parametrize("digit", b"0139")
def test_a_flipped_digit_in_a_format_number_is_damage(toy, part, digit):
    toy.update(ROWS)
    [path] = toy.files(f".kiln/{part}")
    path.write_bytes(re.sub(rb'("format": )2', rb"\g<1>%c" % digit, path.read_bytes()))
    toy.update(ROWS | {"d": "deer"})
    assert toy.encoded == ["deer"]
    toy.assert_holds(ROWS | {"d": "deer"})


def test_a_flipped_bit_is_found_by_a_default_reader(toy):
    toy.update(ROWS)
    flip_bit(*place_of(toy.root, "b"))
    with pytest.raises(KilnError, match="fails its checksum"):
        Cache(toy.root).get("b")


def test_a_read_only_cache_that_needs_only_a_new_plan_is_fresh(local_toy, monkeypatch):
    local_toy.update(ROWS)
    monkeypatch.setattr(planner, "READING_RULES", 0)
    before = contents(local_toy.root)
    with monkeypatch.context() as patch:  # root may write anywhere
        patch.setattr(locks, "_open", Mock(side_effect=PermissionError(errno.EACCES, "no")))
        assert local_toy.update(ROWS)["version"] == Cache(local_toy.root).version
    assert contents(local_toy.root) == before
    assert local_toy.update(ROWS | {"d": "deer"})["encoded"] == 1


def test_a_dry_run_refuses_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is a file"):
        Toy(tmp_path / "file/cache").update(ROWS, dry_run=True)
