"""A run that stops at its commit, and bookkeeping that is lost around one."""

from unittest.mock import Mock

import pytest

from tensorkiln import Cache
from tensorkiln.store.format.folder import HEAD, PLAN, SCRATCH
from tensorkiln.store.status import cache_status
from tests.store.test_upkeep import EDITED, ROWS, stop_after_one_unit
from tests.store.toy import flip_bit, place_of


def stop_at_the_commit(toy, rows, **options):
    """The version and the head's copy are written, and the head is not."""
    storage = type(toy.folder.storage)
    swap, stop = storage.swap, Mock(side_effect=KeyboardInterrupt)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "swap", lambda *given: (stop if given[1] == HEAD else swap)(*given))
        with pytest.raises(KeyboardInterrupt):
            toy.update(rows, **options)


def status(toy, rows):
    return cache_status("toy", toy.pipeline, toy.settings(rows))


def test_gc_keeps_a_run_that_lacks_only_its_commit(toy):
    toy.update(ROWS, shard_size=8)
    toy.update({"id0": ROWS["id0"]}, shard_size=8)  # which invites a repack
    stop_at_the_commit(toy, EDITED, shard_size=8)
    assert toy.gc().repacked_shards == []
    assert toy.update(EDITED, shard_size=8)["encoded"] == 0
    toy.assert_holds(EDITED)


def test_gc_keeps_it_through_a_repair_too(toy):
    toy.update(ROWS)
    stop_at_the_commit(toy, EDITED)
    flip_bit(*place_of(toy.root, "id0"))
    toy.repair()
    toy.gc()
    assert toy.update(EDITED)["encoded"] == 0


def test_gc_keeps_the_shards_of_an_unfinished_run_whose_plan_is_damaged(toy):
    toy.update(ROWS)
    stop_after_one_unit(toy, EDITED)
    flip_bit(toy.file(PLAN), 40)
    assert toy.gc().deleted_shards == []
    assert toy.update(EDITED)["encoded"] == 6


def test_a_commit_that_was_given_up_does_not_come_back_with_a_lost_head(toy):
    first = toy.update(ROWS)["version"]
    stop_at_the_commit(toy, EDITED)
    assert toy.update(ROWS)["version"] == first
    toy.gc()
    toy.file(HEAD).unlink()
    assert Cache(toy.root).version == first


def test_a_lost_shard_is_stale_until_its_replacement_is_committed(toy):
    toy.update(ROWS)
    place_of(toy.root, "id0")[0].unlink()
    toy.record = {"device": "another"}  # so the new shard has another name
    stop_at_the_commit(toy, ROWS)
    assert status(toy, ROWS).state == "stale"
    assert toy.update(ROWS)["encoded"] == 0
    assert status(toy, ROWS).state == "fresh"


def test_an_old_or_garbled_index_is_stale(toy):
    toy.update(ROWS)
    old = toy.file("index.json").read_bytes()
    toy.update(EDITED)
    for wrong in (old, b"{"):
        toy.file("index.json").write_bytes(wrong)
        assert status(toy, EDITED).reasons == ["it has to be published again"]
        assert toy.update(EDITED)["encoded"] == 0
        toy.assert_holds(EDITED)


def test_damaged_scratch_files_do_not_stop_a_repack(toy):
    toy.update(ROWS, shard_size=8)
    kept = {"id0": ROWS["id0"]}
    toy.update(kept, shard_size=8)
    for file in toy.files(SCRATCH):
        flip_bit(file, 10)
    assert toy.gc().new_shards == 1
    toy.assert_holds(kept)


def test_a_reader_keeps_its_version_when_the_manifest_is_restored(local_toy):
    toy = local_toy
    toy.update(ROWS)
    reader = Cache(toy.root)
    flip_bit(toy.manifest()[0], 40)
    toy.update(EDITED)
    assert toy.gc().kept_versions[reader.version] == "being read"
