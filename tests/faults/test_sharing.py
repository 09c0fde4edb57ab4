"""Two writers, and readers beside a writer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorkiln import Cache, KilnError
from tensorkiln.store.format.tags import add_tag
from tensorkiln.store.write.claims import build_units
from tensorkiln.store.write.planner import plan_cache
from tensorkiln.store.write.publish import publish
from tests.core.test_locks import wait_for
from tests.store.toy import Toy, assert_cache_holds


def generation(number):
    return {f"id{row}": f"text {row} of {number * (row % 3 > 0)}" for row in range(6)}


def test_a_second_writer_waits_and_names_the_first(toy, caplog):
    toy.update({"a": "ant"})
    inside, go_on, other = threading.Event(), threading.Event(), Toy(toy.root)
    toy.before_encoding = lambda: (inside.set(), go_on.wait(60))
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(toy.update, generation(1))
        inside.wait(60)
        second = pool.submit(other.update, {"z": "zebra"}, prune=False)
        try:
            wait_for(lambda: "held by process" in caplog.text)
            assert not other.encoded
            add_tag(toy.folder, "meanwhile", Cache(toy.root).version)
        finally:
            go_on.set()
    assert (first.result()["rows"], second.result()["rows"]) == (6, 7)
    toy.assert_holds(generation(1) | {"z": "zebra"})
    toy.assert_holds({"a": "ant"}, version="meanwhile")


def test_a_superseded_or_unbuilt_plan_is_not_published(toy):
    old = plan_cache(toy.pipeline, toy.settings(generation(1)))
    build_units(toy.pipeline, toy.settings(), old)
    new = plan_cache(toy.pipeline, toy.settings(generation(2)))
    with pytest.raises(KilnError, match="planned again"):
        publish(toy.folder, old)
    with pytest.raises(KilnError, match="no sound shard holds 'id1'"):
        publish(toy.folder, new)
    assert not toy.folder.exists("index.json")


def test_a_reader_keeps_its_view_through_update_rebuild_and_gc(local_toy):
    local_toy.update(generation(1))
    reader = Cache(local_toy.root, verify=True)
    version = reader.version
    local_toy.update(generation(2))
    local_toy.update(generation(2), model="two", rebuild=True)
    assert local_toy.gc().kept_versions[version] == "being read"
    assert_cache_holds(reader, generation(1))
    del reader
    assert local_toy.gc().deleted_versions == [version]


def test_readers_that_open_at_any_moment_see_one_whole_version(local_toy):
    def write():
        for number in range(2, 12):
            local_toy.update(generation(number))
            local_toy.gc()

    local_toy.update(generation(1))
    seen = set()
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        while not writer.done():
            cache = Cache(local_toy.root, verify=True)
            number = int(cache.info("id1")["source"].split()[-1])
            assert_cache_holds(cache, generation(number))
            seen.add(number)
        writer.result()
    assert len(seen) > 1
