"""`cache info`, `tag` and `gc`."""

import pytest

from tensorkiln import Cache, KilnError
from tensorkiln.store.update import fresh_plan
from tests.store.toy import contents, flip_bit, place_of

ROWS = {f"id{number}": f"text {number}" for number in range(8)}
EDITED = {id: text.upper() for id, text in ROWS.items()}


def shard_bytes(toy):
    return sum(one.size for one in toy.folder.shards().values())


def stop_after_one_unit(toy, rows, **options):
    def stop():
        if toy.encoded:
            raise KeyboardInterrupt

    toy.before_encoding = stop
    with pytest.raises(KeyboardInterrupt):
        toy.update(rows, **options)
    toy.before_encoding = lambda: None


def test_info_tells_live_from_dead(toy, cli):
    first = toy.update(ROWS)["version"]
    cli("cache", "tag", toy.root, "june")
    dead = shard_bytes(toy)
    second, before = toy.update(EDITED)["version"], contents(toy.root)
    facts = cli("cache", "info", toy.root, "--json").json
    assert (facts["rows"], facts["tokens"], facts["shards"], facts["dead_shards"]) == (8, 48, 4, 4)
    assert (facts["live_bytes"], facts["dead_bytes"]) == (shard_bytes(toy) - dead, dead)
    text = cli("cache", "info", toy.root).out
    assert f"{second}: 8 ids, current\n  {first}: 8 ids, tag 'june', replaced" in text
    assert contents(toy.root) == before
    place_of(toy.root, "id0")[0].unlink()
    assert "cache repair" in cli("cache", "info", toy.root).out


def test_a_tag_keeps_its_version_until_it_is_deleted(toy, cli):
    first = toy.update(ROWS)["version"]
    toy.update(EDITED, model="two", rebuild=True)
    cli("cache", "tag", toy.root, "june", "--of", first, "--dry-run")
    assert not toy.file(".kiln/tags.json").exists()
    cli("cache", "tag", toy.root, "june", "--of", first)
    assert "already names" in cli("cache", "tag", toy.root, "june", status=2).err
    assert toy.gc().deleted_shards == []
    toy.assert_holds(ROWS, version="june")
    cli("cache", "tag", toy.root, "june", "--delete")
    assert len(toy.gc().deleted_shards) == 4
    with pytest.raises(KilnError, match="no version 'june'"):
        Cache(toy.root, "june")


@pytest.mark.parametrize(
    "arguments", [["../x"], [""], ["0123456789abcdef"], ["x", "--of", "y"], ["x", "--delete"]]
)
def test_bad_tags_are_refused(toy, cli, arguments):
    toy.update(ROWS)
    cli("cache", "tag", toy.root, *arguments, status=2)
    assert not toy.file(".kiln/tags.json").exists()


def test_repair_mends_tagged_versions_with_their_own_model(toy, cli):
    toy.update(ROWS)
    cli("cache", "tag", toy.root, "june")
    place = place_of(toy.root, "id3")
    toy.update(EDITED, model="two", rebuild=True)
    flip_bit(*place)
    assert "'june'" in cli("cache", "verify", toy.root, status=1).err
    toy.record = {"device": "another"}  # so the mended shard gets another name
    assert list(toy.repair().moved_tags) == ["june"]
    assert toy.encoded == ["text 3"]
    toy.gc()
    toy.assert_holds(ROWS, version="june")
    assert fresh_plan(toy.pipeline, toy.settings(EDITED, model="two"))


@pytest.mark.parametrize("damaged", ["tags", "tagged catalogue", "live shard"])
def test_gc_deletes_nothing_from_a_damaged_cache(toy, cli, damaged):
    first = toy.update(ROWS)["version"]
    cli("cache", "tag", toy.root, "june")
    toy.update({"x": "an extra"})
    toy.update(EDITED)
    if damaged == "live shard":
        place_of(toy.root, "id0")[0].unlink()
    else:
        tags = toy.file(".kiln/tags.json"), toy.file(".kiln/copies/tags.json.zst")
        for file in tags if damaged == "tags" else toy.manifest(first):
            flip_bit(file, -20)
    before = contents(toy.root)
    cli("cache", "gc", toy.root, "--grace-hours", 0, status=1)
    assert contents(toy.root) == before


def test_gc_waits_out_the_grace_period_and_touches_only_our_files(toy, cli):
    first = toy.update(ROWS)["version"]
    toy.update(EDITED)
    theirs = [toy.file(name) for name in ("notes.txt", "shard-0-0.safetensors", ".kiln/mine")]
    theirs.append(toy.file("shard-000099.safetensors"))
    for path in theirs:
        path.write_bytes(b"mine")
    assert f"{first}: replaced within the last 24 hours" in cli("cache", "gc", toy.root).out
    before = contents(toy.root)
    dry = cli("cache", "gc", toy.root, "--grace-hours", 0, "--dry-run", "--json").json
    assert contents(toy.root) == before
    done = cli("cache", "gc", toy.root, "--grace-hours", 0, "--json").json
    assert dry == done | {"dry_run": True}
    gone = before.keys() - contents(toy.root).keys()
    assert len(gone) == 4 + 2 * 3  # shards; a manifest and two segments, each with its copy
    assert done["freed_bytes"] == sum(len(before[path][0]) for path in gone)
    assert all(path.exists() for path in theirs)
    toy.assert_holds(EDITED)


def test_gc_keeps_what_a_stale_index_names(toy):
    toy.update(ROWS)
    index = toy.file("index.json").read_bytes()
    toy.update(EDITED)
    toy.file("index.json").write_bytes(index)
    assert toy.gc().deleted_shards == []


def test_gc_and_repair_leave_an_unfinished_rebuild_resumable(toy):
    toy.update(ROWS)
    stop_after_one_unit(toy, ROWS, model="two", rebuild=True)
    flip_bit(*place_of(toy.root, "id0"))
    toy.repair()
    toy.gc()
    toy.assert_holds(ROWS)
    assert toy.update(ROWS, model="two")["encoded"] == 6


def test_mostly_dead_shards_are_repacked(toy):
    toy.update(ROWS, shard_size=4)
    kept = {id: ROWS[id] for id in ("id0", "id4", "id5", "id6")}
    toy.update(kept, shard_size=4)
    wasteful, sound = (place_of(toy.root, id)[0] for id in ("id0", "id4"))
    assert toy.gc(dry_run=True).repacked_shards == [wasteful.name]
    assert toy.gc(grace_hours=1).new_shards == 1
    assert wasteful.exists()
    assert toy.gc().deleted_shards == [wasteful.name]
    assert sound.exists()
    toy.assert_holds(kept)
    assert fresh_plan(toy.pipeline, toy.settings(kept, shard_size=4))
    assert toy.update(kept | {"new": "a newt"}, shard_size=4)["shards"] == 1
    assert place_of(toy.root, "id4")[0] == sound


def test_tiny_shards_are_merged_once(toy):
    for id, text in ROWS.items():
        toy.update({id: text}, prune=False, shard_size=100)
    done = toy.gc()
    assert (len(done.repacked_shards), len(toy.folder.shards())) == (8, 1)
    toy.assert_holds(ROWS)
    assert toy.gc().version == done.version


def test_a_repack_does_not_launder_damage(toy):
    for id in ("id0", "id1"):
        toy.update({id: ROWS[id]}, prune=False, shard_size=100)
    flip_bit(*place_of(toy.root, "id0"))
    with pytest.raises(KilnError, match="cache repair"):
        toy.gc()
    toy.repair()
    toy.gc()
    toy.assert_holds({id: ROWS[id] for id in ("id0", "id1")})
