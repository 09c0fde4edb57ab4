"""Full and read-only disks, sources that change under a run, and inputs that cannot be used."""

import errno
import itertools
import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tensorkiln import Cache, KilnError
from tensorkiln.core.errors import InputError
from tensorkiln.core.files import atomic
from tensorkiln.store.write.build import Builder
from tensorkiln.text.encoder import TextEncoder
from tests.store.toy import contents
from tests.tiny import PROMPTS, assert_holds, write_prompts

OLD = {"a": "ant", "b": "bear"}
NEW = {"a": "ant", "c": "camel", "d": "donkey", "e": "echidna"}


def fail_with(number):
    def fail(path, *_, **__):
        raise OSError(number, os.strerror(number), str(path))

    return fail


@contextmanager
def files_of_at_most(count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def read_only(root):
    """Root ignores permissions, so it becomes an ordinary user for a while."""
    paths = [root, *root.rglob("*")]
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    here, user = os.getcwd(), os.geteuid()
    os.chdir(root)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        os.chdir(here)
        for path in paths:
            path.chmod(0o755)


def test_space_is_checked_before_the_model_loads(embed, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10_000))
    monkeypatch.setattr(Builder, "load", None)
    assert "only 10.0 kB is free" in embed(PROMPTS, status=1).err


def test_a_shard_that_does_not_fit_is_a_clear_error(embed, tiny_model, tmp_path):
    embed({"a": "a fox"})
    big = {"big": "a fox " * 400}
    with files_of_at_most(100_000):
        assert "finished work is kept" in embed(big, status=1).err
    assert_holds(Cache(tmp_path / "cache"), tiny_model(), {"a": "a fox"})
    assert not list((tmp_path / "cache/.kiln/staging").iterdir())
    assert embed(big).json["encoded"] == 1


def test_a_disk_that_fills_at_any_write_loses_nothing(local_toy, monkeypatch):
    honest = atomic.sync
    for writes in itertools.count():
        shutil.rmtree(local_toy.root, ignore_errors=True)
        local_toy.update(OLD)
        syncs = itertools.chain([honest] * writes, itertools.repeat(fail_with(errno.ENOSPC)))
        with monkeypatch.context() as patch:
            patch.setattr(atomic, "sync", lambda path, syncs=syncs: next(syncs)(path))
            try:
                local_toy.update(NEW)
                break
            except OSError:
                assert list(Cache(local_toy.root)) in (list(OLD), list(NEW))
        finished = len(list(local_toy.root.glob("shard-*"))) - 1
        assert local_toy.update(NEW)["shards"] == 2 - finished
        local_toy.assert_holds(NEW)
    assert writes > 10


def test_gc_frees_space_on_a_full_disk(local_toy, monkeypatch):
    local_toy.update(OLD)
    local_toy.update({"z": "zebra"})
    monkeypatch.setattr(atomic, "commit", fail_with(errno.ENOSPC))
    assert len(local_toy.gc().deleted_shards) == 1


def test_a_read_only_cache_is_read_and_verified_but_not_written(local_toy, cli):
    local_toy.update(OLD)
    for command in ("info", "verify", "gc"):  # so that all is imported while that is allowed
        cli("cache", command, local_toy.root)
    before = contents(local_toy.root)
    with read_only(local_toy.root):
        local_toy.root = Path()  # the folders above are closed to that user
        assert local_toy.update(OLD)["shards"] == 0
        cli("cache", "verify", ".")
        cli("cache", "info", ".")
        assert "Check its permissions" in cli("cache", "gc", ".", status=1).err
        with pytest.raises(PermissionError):
            local_toy.update(NEW)
    assert contents(local_toy.folder.root) == before


@pytest.mark.parametrize("changed", ["prompts", "weights"])
def test_a_source_changed_during_a_run_is_not_stored_under_its_old_fingerprint(
    embed, tiny_model, tmp_path, monkeypatch, changed
):
    model, honest = shutil.copytree(tiny_model(), tmp_path / "model"), Builder.load
    edited, other = PROMPTS | {"hen": "a brown hen"}, tiny_model(seed=1)

    def change_then_load(*arguments):
        if changed == "prompts":
            write_prompts(tmp_path / "prompts.jsonl", edited)
        else:
            shutil.copy(other / "model.safetensors", model)
        honest(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Builder, "load", change_then_load)
        first = embed(PROMPTS, model=model, status=int(changed == "weights"))
    if changed == "weights":
        assert "changed" in first.err
        assert not list(tmp_path.glob("cache/*.safetensors"))
    else:
        assert_holds(Cache(tmp_path / "cache"), model, PROMPTS)
        assert embed(None, model=model).json["encoded"] == 1
        assert_holds(Cache(tmp_path / "cache"), model, edited)


def test_weights_overwritten_after_they_are_loaded_store_nothing(
    embed, tiny_model, tmp_path, monkeypatch
):
    model, honest = shutil.copytree(tiny_model(), tmp_path / "model"), TextEncoder.encode

    def overwrite_then_encode(*arguments):
        shutil.copy(tiny_model(seed=1) / "model.safetensors", model)
        return honest(*arguments)

    monkeypatch.setattr(TextEncoder, "encode", overwrite_then_encode)
    assert "changed after this run was planned" in embed(PROMPTS, model=model, status=1).err
    assert not list(tmp_path.glob("cache/*.safetensors"))


def test_all_unusable_inputs_are_listed_at_once_and_good_work_is_kept(toy):
    toy.refuse_early = False
    bad = {f"bad{number}": f"{'?!'[number % 2]}{number}" for number in range(30)}
    with pytest.raises(InputError, match=r"(?s)30 of the inputs.*unusable\.txt"):
        toy.update(OLD | bad)
    listed = toy.folder.read(".kiln/unusable.txt").decode().splitlines()
    assert {line.partition(":")[0] for line in listed} == bad.keys()
    assert toy.update(OLD | bad, on_error="skip")["skipped"] == 30
    assert all(text.startswith("!") for text in toy.encoded)
    toy.assert_holds(OLD)
    place = toy.files("shard-")[0]
    place.unlink()
    toy.repair()
    assert toy.update(OLD | bad, on_error="skip")["skipped"] == 30


def test_a_folder_that_is_not_a_cache_is_left_alone(local_toy, cli):
    local_toy.root.mkdir()
    for command in ("info", "verify", "repair", "gc"):
        assert "no published cache" in cli("cache", command, local_toy.root, status=2).err
    (local_toy.root / "index.json").write_text("[1, 2]")
    with pytest.raises(KilnError, match="not a cache's index"):
        local_toy.update(OLD)
    assert list(local_toy.root.iterdir()) == [(local_toy.root / "index.json")]
