"""`cache copy`, and the probe datasets and releases that it brings down."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tensorkiln import Cache, KilnError, ProbeDataset
from tensorkiln.checkpoints.hrm.demo import make_run
from tensorkiln.core.files.paths import any_path
from tensorkiln.core.s3 import objects
from tensorkiln.probes.demo import write_demo_snapshots
from tensorkiln.storage import published
from tests.prompts.conftest import write
from tests.store import format1
from tests.store.toy import Toy, flip_bit, place_of

ROWS = {f"r{n}": f"row {n}" for n in range(6)}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_only_what_is_missing_is_sent(toy, bucket, proxy, cli, tmp_path):
    (local := Toy(tmp_path / "local")).update(ROWS)
    cli("cache", "tag", "local", "first")
    assert cli("cache", "copy", "local", toy.root, "--dry-run", "--json").json["files"] == 3
    assert not toy.folder.storage.list("")

    last = place_of(local.root, "r5")[0].name
    proxy.fault = lambda method, path, _: (
        (500, "Down") if method == "PUT" and last in path else None
    )
    cli("cache", "copy", "local", toy.root, status=1)
    assert toy.folder.current() is None
    proxy.fault = lambda *_: None
    assert cli("cache", "copy", "local", toy.root, "--json").json["present"] >= 1
    toy.assert_holds(ROWS)

    local.update(rows := ROWS | {"r0": "an edit"})
    assert cli("cache", "copy", "local", toy.root, "--json").json["files"] == 1
    assert toy.update(rows)["encoded"] == 0
    cli("cache", "copy", "local", toy.root, "--version", "first")
    cli("cache", "copy", toy.root, f"{bucket}/other", "--version", "first")
    cli("cache", "copy", f"{bucket}/other", "back")
    Toy(any_path(f"{bucket}/other")).assert_holds(ROWS, version="first")
    Toy(tmp_path / "back").assert_holds(ROWS)


def test_help_shows_a_commands_whole_docstring(cli):
    assert "It verifies" in cli("cache", "copy", "--help").out
    assert "The runs show in the UI" in cli("backfill", "--help").out


def test_damage_is_not_copied(toy, cli, tmp_path):
    (local := Toy(tmp_path / "local")).update(ROWS)
    flip_bit(*place_of(local.root, "r3"))
    assert "lost or damaged" in cli("cache", "copy", "local", toy.root, status=1).err
    assert toy.folder.current() is None


def test_a_damaged_catalogue_is_copied_from_its_sound_twin_or_not_at_all(cli, tmp_path):
    (local := Toy(tmp_path / "local")).update(ROWS)
    segment, twin = local.segment()
    sound = segment.read_bytes()
    flip_bit(segment, 5)
    cli("cache", "copy", "local", "one")
    assert Path("one", segment.name).read_bytes() == sound
    flip_bit(twin, 5)
    assert "lost or damaged" in cli("cache", "copy", "local", "two", status=1).err
    assert Toy(tmp_path / "two").folder.current() is None


def test_a_shard_with_bytes_after_its_tensors_is_not_copied(cli, tmp_path):
    (local := Toy(tmp_path / "local")).update(ROWS)
    shard = place_of(local.root, "r3")[0]
    shard.write_bytes(shard.read_bytes() + b"\n")
    assert "lost or damaged" in cli("cache", "copy", "local", "other", status=1).err


def test_a_folder_that_changes_while_it_is_uploaded_is_not_published(bucket, proxy):
    def edit(method, path, _):
        if method == "PUT" and path.endswith("a.txt"):
            write("folder/b.txt", "another")

    write("folder/a.txt", "one")
    proxy.fault = edit
    with pytest.raises(KilnError, match="changed while it was being uploaded"):
        published.upload(Path("folder"), any_path(bucket))
    assert published.read_pointer(any_path(bucket)) == (None, {})


def test_a_cache_of_the_first_release_is_copied_and_stays_fresh(bucket, cli, tmp_path):
    command = format1.copy_of("tagged", tmp_path)
    command[command.index("--out") + 1] = f"{bucket}/cache"
    cli("cache", "copy", "tagged", f"{bucket}/cache")
    old, new = Cache("tagged"), Cache(f"{bucket}/cache", verify=True)
    torch.testing.assert_close({id: new[id] for id in new}, {id: old[id] for id in old})
    assert cli(*command, "--json").json["encoded"] == 0


def test_a_replaced_version_goes_after_a_day_and_nothing_else_does(bucket, put, monkeypatch):
    def upload(text):
        write("folder/a.txt", text)
        return published.upload(Path("folder"), any_path(bucket))[0]["version"]

    first, second = upload("one"), upload("two")
    put("0123456789abcdef/mine", b"")
    kept = {".kiln/", "current.json", "0123456789abcdef/"}
    assert dict(objects.listing(f"{bucket}/")).keys() == {*kept, f"{first}/", f"{second}/"}
    monkeypatch.setattr(published, "_GRACE_SECONDS", 0)
    third = upload("three")
    assert dict(objects.listing(f"{bucket}/")).keys() == {*kept, f"{third}/"}


def test_a_release_appears_whole_or_not_at_all(bucket, proxy, cli, tmp_path):
    make_run(tmp_path / "run")
    convert = "convert", "--ckpt-path", "run", "--json", "--out"
    assert cli(*convert, f"{bucket}/r", "--ckpt-epoch", 1).json["url"].startswith(f"{bucket}/r/")
    proxy.fault = lambda method, path, _: (500, "Down") if "conversion.json" in path else None
    cli(*convert, f"{bucket}/r", "--ckpt-epoch", 2, status=1)
    proxy.fault = lambda *_: None
    for epoch in (1, 2):
        cli("cache", "copy", f"{bucket}/r", f"down{epoch}")
        cli(*convert, f"local{epoch}", "--ckpt-epoch", epoch)
        weights = (load_file(f"{one}{epoch}/model.safetensors") for one in ("down", "local"))
        torch.testing.assert_close(*weights, rtol=0, atol=0)
        assert not cli(*convert, f"{bucket}/r", "--ckpt-epoch", 2).json["converted"]


def test_a_probe_dataset_is_published_and_brought_down(bucket, put, cli, tmp_path):
    command = ["probe", "--max-prompts", 2, "--json"]
    for name, root in write_demo_snapshots(tmp_path / "snapshots", prompts=2).items():
        command += [f"--{name}", root]
    put("theirs/0123456789abcdef/weights.bin", b"mine"), put("theirs/current.json", b"{}")
    assert "holds other objects" in cli(*command, "--out", f"{bucket}/theirs", status=2).err
    url = cli(*command, "--out", f"{bucket}/p").json["url"]
    cli(*command, "--out", "local")
    shutil.rmtree("xdg")  # as on another machine
    make_run(tmp_path / "run")
    release = "convert", "--ckpt-path", "run", "--out", f"{bucket}/p"
    assert "holds a probe dataset" in cli(*release, status=2).err
    cli("cache", "copy", f"{bucket}/p", "down")
    down, local = ([item["features"] for item in ProbeDataset(one)] for one in ("down", "local"))
    torch.testing.assert_close(down, local, rtol=0, atol=0)
    put(f"{url.removeprefix(bucket + '/')}manifest.json", b"{}")
    assert "lost or damaged" in cli("cache", "copy", f"{bucket}/p", "again", status=1).err
    assert not (tmp_path / "again").exists()
