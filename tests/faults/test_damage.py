"""Shards cut, deleted or flipped, records lost, and formats from the future."""

import json
import pickle

import pytest
import torch

from tensorkiln import Cache, KilnError
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.records import sealed
from tensorkiln.storage.local import LocalFolder
from tensorkiln.store.format import shards
from tensorkiln.store.update import fresh_plan
from tensorkiln.store.upkeep.verify import verify
from tensorkiln.vision.ming.demo import write_demo
from tests.store.test_upkeep import stop_after_one_unit
from tests.store.toy import contents, flip_bit, flip_word, place_of, resize
from tests.tiny import PROMPTS, assert_holds

ROWS = {"a": "ant", "b": "bear", "c": "camel", "d": "donkey", "e": "echidna", "f": "flamingo"}


def failed(run):
    checks = run.json["checks"]
    return {check["name"]: check["offenders"] for check in checks if not check["passed"]}


@pytest.mark.parametrize(
    ("harm", "encoded"), [("deleted", ["camel", "donkey"]), ("cut", ["donkey"])]
)
def test_the_next_run_rebuilds_just_a_lost_shard(toy, harm, encoded):
    toy.update(ROWS)
    shard, offset = place_of(toy.root, "d")
    others = {name: one for name, one in toy.folder.shards().items() if name != shard.name}
    shard.unlink() if harm == "deleted" else resize(shard, offset + 1)
    with pytest.raises(KilnError, match=f"{shard.name} is .*'d'.*cache repair"):
        Cache(toy.root).get("d")
    assert toy.update(ROWS)["shards"] == 1
    assert toy.encoded == encoded
    assert others.items() < toy.folder.shards().items()
    toy.assert_holds(ROWS)


def test_a_flipped_bit_is_named_and_only_its_prompt_encoded(embed, cli, tiny_model, tmp_path):
    out = tmp_path / "cache"
    embed(PROMPTS, "--shard-size", 3)
    assert cli("cache", "verify", out, "--json").json["rows"] == 7
    shard, offset = place_of(out, "hen")
    flip_bit(shard, offset + 5)
    (tmp_path / "prompts.jsonl").unlink()

    with pytest.raises(KilnError, match="checksum, so 'hen'"):
        Cache(out, verify=True).get("hen")
    before = contents(out)
    assert cli("cache", "repair", out, "--dry-run", "--json").json["ids"] == ["hen"]
    assert contents(out) == before
    found = cli("cache", "verify", out, "--json", status=1)
    assert failed(found) == {"shards_whole": [shard.name], "tensors_intact": ["hen"]}
    assert "'hen'" in found.err
    assert "Encoded 1 and copied 2" in cli("cache", "repair", out, "--compute-dtype", "float32").out
    assert_holds(Cache(out, verify=True), tiny_model(), PROMPTS)
    cli("cache", "verify", out)
    assert "nothing to repair" in cli("cache", "repair", out).out


def test_a_media_cache_is_repaired_from_its_files(cli, tmp_path):
    write_demo(tmp_path)
    out, images = tmp_path / "cache", tmp_path / "media/shapes"
    flags = ["--model", tmp_path / "models/random-ming", "--media", images, "--out", out]
    cli("embed-media", *flags, "--max-pixels", 4096, "--compute-dtype", "float32")
    right = Cache(out).get("square.jpg")
    flip_bit(*place_of(out, "square.jpg"))
    (images / "square.jpg").rename(tmp_path / "away")
    assert "square.jpg" in cli("cache", "repair", out, status=1).err
    assert len(Cache(out)) == 4
    (tmp_path / "away").rename(images / "square.jpg")
    assert cli("cache", "repair", out, "--compute-dtype", "float32", "--json").json["encoded"] == 1
    torch.testing.assert_close(Cache(out, verify=True).get("square.jpg"), right)
    assert cli("cache", "info", out, "--json").json["pipeline"] == "media"


def test_a_repaired_cache_is_still_fresh(toy):
    toy.update(ROWS)
    flip_bit(*place_of(toy.root, "a"))
    toy.repair()
    assert fresh_plan(toy.pipeline, toy.settings(ROWS))


def test_the_same_shard_can_be_damaged_twice(toy):
    toy.update({"a": "ant"})
    for _ in range(2):
        flip_bit(*place_of(toy.root, "a"))
        verify(toy.folder, mark=True)
        toy.update({"a": "ant"})
        toy.assert_holds({"a": "ant"})
    assert len(toy.folder.shards()) == 1


def test_a_stop_just_before_a_shard_replaces_its_damaged_self(local_toy, monkeypatch):
    def stop(storage, name, parts, write=LocalFolder.write):
        if name.startswith("shard-"):
            raise KeyboardInterrupt
        write(storage, name, parts)

    local_toy.update({"a": "ant"})
    flip_bit(*place_of(local_toy.root, "a"))
    verify(local_toy.folder, mark=True)
    with monkeypatch.context() as patch:
        patch.setattr(LocalFolder, "write", stop)
        with pytest.raises(KeyboardInterrupt):
            local_toy.update({"a": "ant"})
    local_toy.update({"a": "ant"})
    local_toy.assert_holds({"a": "ant"})


def test_known_damage_survives_a_chmod(local_toy):
    local_toy.update(ROWS)
    shard, offset = place_of(local_toy.root, "a")
    flip_bit(shard, offset)
    verify(local_toy.folder, mark=True)
    (local_toy.root / shard.name).chmod(0o640)
    local_toy.update(ROWS)
    local_toy.assert_holds(ROWS)


def test_a_shard_restored_from_a_backup_needs_no_work(toy):
    toy.update(ROWS)
    shard, offset = place_of(toy.root, "a")
    flip_bit(shard, offset)
    verify(toy.folder, mark=True)
    flip_bit(shard, offset)
    assert toy.repair().copied == 0
    assert toy.update(ROWS)["shards"] == 0


def test_damage_is_never_copied(toy):
    toy.update(ROWS)
    flip_bit(*place_of(toy.root, "a"))
    with pytest.raises(KilnError, match="Run again"):
        toy.update(ROWS | {"twin": "ant"})
    toy.update(ROWS | {"twin": "ant"})
    assert toy.encoded == []
    toy.assert_holds(ROWS | {"twin": "ant"})


def test_a_damaged_dead_row_does_not_come_back(toy):
    toy.update(ROWS)
    place = place_of(toy.root, "a")
    toy.update({"z": "zebra"})
    flip_bit(*place)
    assert verify(toy.folder, mark=True).unneeded == [place[0].name]
    toy.update(ROWS)
    assert toy.encoded == ["ant"]
    toy.assert_holds(ROWS)


def test_a_damaged_header_costs_no_encoding_even_without_the_inventory(toy):
    toy.update(ROWS)
    flip_bit(place_of(toy.root, "a")[0], 30)
    toy.file(".kiln/inventory.json").unlink()
    assert (toy.repair().copied, toy.encoded) == (2, [])
    toy.assert_holds(ROWS)


@pytest.mark.parametrize("command", ["run", "repair"])
@pytest.mark.parametrize(
    "lost",
    [
        [".kiln/versions"],
        [".kiln/segments"],
        [".kiln/copies"],
        [".kiln/scratch"],
        ["index.json"],
        [".kiln/versions", ".kiln/segments", ".kiln/head.json", "index.json"],
        [".kiln/segments", ".kiln/copies"],
        [".kiln/versions", ".kiln/copies"],
        [".kiln/head.json", ".kiln/copies", "index.json"],
        [".kiln"],
    ],
    ids=" ".join,
)
def test_lost_records_come_back_with_nothing_encoded(toy, lost, command):
    toy.update(ROWS)
    toy.update(ROWS | {"a": "an edit"})
    live = {id: text for id, text in ROWS.items() if id != "b"}
    version = toy.update(live)["version"]
    for file in (file for start in lost for file in toy.files(start)):
        file.unlink()
    # The other ids are in no source now, so only the cache can remember them.
    toy.update({"c": "camel"}, prune=False) if command == "run" else toy.repair()
    assert toy.encoded == []
    toy.assert_holds(live)
    assert Cache(toy.root).version == version


def test_with_only_shards_left_the_sources_decide(toy, cli):
    toy.update(ROWS)
    toy.update(ROWS | {"a": "an edit"})
    for file in (*toy.files(".kiln"), toy.file("index.json")):
        file.unlink()
    for command in ("gc", "repair"):
        assert "not encoded again" in cli("cache", command, toy.root, status=2).err
    live = {id: text for id, text in ROWS.items() if id != "b"}
    assert toy.update(live, prune=False)["shards"] == 0
    toy.assert_holds(live)


def test_a_lost_catalogue_and_a_lost_shard_lose_no_id(toy):
    toy.update(ROWS)
    place_of(toy.root, "a")[0].unlink()
    toy.segment()[0].unlink()
    toy.repair()
    assert toy.encoded == ["ant", "bear"]
    toy.assert_holds(ROWS)


def test_verify_sees_a_flipped_bit_in_the_catalogue_and_the_index(toy, cli):
    toy.update(ROWS)
    flip_word(toy.segment()[0], b"flamingo")
    flip_bit(toy.file("index.json"), 2)
    found = failed(cli("cache", "verify", toy.root, "--json", status=1))
    assert found.keys() == {"catalogue_intact", "index_matches"}
    assert toy.repair().restored == ["catalogue", "index.json"]
    assert Cache(toy.root).info("f")["source"] == "flamingo"
    toy.assert_holds(ROWS)


@pytest.mark.parametrize(
    ("harm", "problem", "ids"),
    [
        (lambda shard: shard.unlink(), "is missing", ["a", "b"]),
        (lambda shard: resize(shard, len(shard.read_bytes()) - 1), "is cut short", ["b"]),
        (lambda shard: resize(shard, len(shard.read_bytes()) + 1), "has grown", None),
        (lambda shard: flip_word(shard, b"bear"), "has a damaged header", None),
    ],
    ids=["missing", "cut", "grown", "header"],
)
def test_verify_says_what_is_wrong_with_a_shard(toy, cli, harm, problem, ids):
    toy.update(ROWS)
    shard, _ = place_of(toy.root, "a")
    harm(shard)
    found = cli("cache", "verify", toy.root, "--json", status=1)
    assert f"{shard.name} {problem}" in found.err
    assert failed(found).get("tensors_intact") == ids


@pytest.mark.parametrize("id", ["f", "stranger"])
def test_an_index_entry_that_points_elsewhere_is_found_and_mended(toy, cli, id):
    toy.update(ROWS)
    index = json.loads(toy.folder.read("index.json"))
    toy.file("index.json").write_bytes(json.dumps(index | {id: index["a"]}).encode())
    assert failed(cli("cache", "verify", toy.root, "--json", status=1)).keys() == {"index_matches"}
    toy.update(ROWS)
    toy.assert_holds(ROWS)


def test_verify_looks_beyond_the_current_version(toy, cli):
    toy.update(ROWS)
    place = place_of(toy.root, "a")
    toy.update({"z": "zebra"})
    flip_bit(*place)
    found = failed(cli("cache", "verify", toy.root, "--json"))
    assert found == {"unneeded_shards_whole": [place[0].name]}

    cli("cache", "tag", toy.root, "june")
    june = toy.manifest()
    toy.update({"y": "yak"})
    flip_word(june[0], b"totals")
    assert failed(cli("cache", "verify", toy.root, "--json", status=1)).keys() == {
        "catalogue_intact"
    }
    june[1].unlink()
    assert failed(cli("cache", "verify", toy.root, "--json", status=1)) == {"tags_listed": ["june"]}


def test_a_loaders_worker_verifies_too(toy):
    toy.update(ROWS)
    flip_bit(*place_of(toy.root, "a"))
    with pytest.raises(KilnError, match="checksum, so 'a'"):
        pickle.loads(pickle.dumps(Cache(toy.root, verify=True))).get("a")


def test_a_flipped_bit_in_the_inventory_reaches_no_version(toy):
    toy.update({"a": "ant"})
    _, offset = place_of(toy.root, "a")
    [inventory] = [one for one in toy.files(".kiln/scratch") if b"shard-" in one.read_bytes()]
    flip_word(inventory, b"[[%d," % offset)
    toy.update({"a": "ant", "twin": "ant"})
    assert toy.encoded == []
    toy.assert_holds({"a": "ant", "twin": "ant"})


@pytest.mark.parametrize("harm", ["plan flipped", "shard cut"])
def test_damage_between_a_stop_and_the_next_run_is_not_published(toy, harm):
    stop_after_one_unit(toy, ROWS)
    [shard] = toy.files("shard-")
    if harm == "plan flipped":
        for file in toy.files(".kiln/scratch"):
            file.write_bytes(file.read_bytes().replace(b"flamingo", b"flamingn"))
    else:
        resize(shard, len(shard.read_bytes()) - 1)
    toy.update(ROWS)
    toy.assert_holds(ROWS)


def test_damage_found_in_an_unfinished_run_is_built_again(toy):
    toy.update({"z": "zebra"})
    stop_after_one_unit(toy, ROWS)
    [shard] = set(toy.files("shard-")) - {place_of(toy.root, "z")[0]}
    flip_bit(shard, len(shard.read_bytes()) - 1)
    verify(toy.folder, mark=True)
    toy.update(ROWS)
    toy.assert_holds(ROWS)


def test_a_flipped_bit_in_the_head_is_found_and_mended(toy, cli):
    toy.update(ROWS)
    flip_word(toy.file(".kiln/head.json"), b"retired")
    assert "catalogue_intact" in failed(cli("cache", "verify", toy.root, "--json", status=1))
    toy.repair()
    toy.assert_holds(ROWS)


@pytest.mark.parametrize("command", ["info", "verify", "repair", "gc", "tag", "run", "read"])
def test_a_cache_from_the_future_is_refused_untouched(toy, cli, command):
    toy.update(ROWS)
    toy.file(".kiln/head.json").write_bytes(b'{"format": 3}')
    before = contents(toy.root)
    if command in ("run", "read"):
        with pytest.raises(InputError, match="Upgrade"):
            toy.update({"z": "zebra"}) if command == "run" else Cache(toy.root)
    else:
        assert (
            "Upgrade" in cli("cache", command, toy.root, *["x"] * (command == "tag"), status=2).err
        )
    assert contents(toy.root) == before


@pytest.mark.parametrize("part", ["plan", "versions", "shard"])
def test_each_part_carries_its_own_format(toy, monkeypatch, part):
    with monkeypatch.context() as patch:
        patch.setattr(shards, "FORMAT", 2 + (part == "shard"))
        toy.update(ROWS)
    for file in toy.files(".kiln" if part == "shard" else f".kiln/{part}"):
        file.unlink() if part == "shard" else file.write_bytes(sealed({}, 3))
    before = contents(toy.root)
    with pytest.raises(InputError, match=f"{part}.* has format version 3"):
        toy.update({"z": "zebra"})
    assert contents(toy.root) == before
