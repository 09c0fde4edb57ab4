"""One flipped bit, or one lost file, anywhere in a cache."""

import random
import shutil
from contextlib import suppress
from functools import partial

import pytest

from tensorkiln import Cache, KilnError, LengthSampler
from tensorkiln.core.files.paths import in_bucket
from tensorkiln.store.format import segments
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.tags import add_tag
from tensorkiln.store.read import shards
from tensorkiln.store.status import cache_status
from tensorkiln.store.upkeep.verify import verify
from tests.store.format1 import SAMPLES
from tests.store.released_calls import digest
from tests.store.toy import File, contents, flip_bit, flip_word

FIRST = {f"id{n}": f"text {n}" for n in range(9)} | {"v#0": "one", "v#1": "two"}
ROWS = {id: text for id, text in FIRST.items() if id != "id2"} | {"id1": "an edit", "new": "a newt"}


def fill(toy, **options):
    add_tag(toy.folder, "first", toy.update(FIRST, **options)["version"])
    toy.update(ROWS, **options)


def readings(root, version, ids):
    """What each call gives. One that raises a `KilnError` with a remedy is left out."""
    found = {}
    with suppress(KilnError):
        cache = Cache(root, version)
        calls = {
            "ids": lambda: (len(cache), list(cache), cache.variants("v"), "id2" in cache),
            "lengths": lambda: (cache.lengths.tolist(), list(LengthSampler(cache, 3))),
            "by_prompt": lambda: digest(cache.by_prompt("one")),
        }
        calls |= {id: partial(lambda id: (digest(cache[id]), cache.info(id)), id) for id in ids}
        for name, call in calls.items():
            try:
                found[name] = call()
            except KilnError as error:
                assert any(word in str(error) for word in ("Run ", "Restore "))  # noqa: PT017
    return found


def wrong_readings(root, count):
    folder, chance, wrong = Folder(root), random.Random(0), []
    ids = {version: list(Cache(root, version)) for version in (None, "first")}
    right = {version: readings(root, version, ids[version]) for version in ids}
    files = {name: data for name, (data, _) in sorted(contents(root).items()) if data}
    for _ in range(count):
        name = chance.choice(list(files))
        flip_bit(File(folder, name), chance.randrange(len(files[name])), chance.randrange(8))
        for version, expected in right.items():
            if not readings(root, version, ids[version]).items() <= expected.items():
                wrong.append(name)
        File(folder, name).write_bytes(files[name])
    return wrong


def test_a_reader_gets_the_right_answer_or_an_error(toy):
    fill(toy)
    # A trial in a bucket takes far longer, and the reader's checks are the same.
    assert wrong_readings(toy.root, 50 if in_bucket(toy.root) else 600) == []


def test_so_does_a_reader_of_format_1(tmp_path):
    assert wrong_readings(shutil.copytree(SAMPLES / "tagged", tmp_path / "cache"), 300) == []


def test_without_its_checksums_a_reader_does_not(local_toy, monkeypatch):
    class Anything(int):
        def __ne__(self, _):
            return False

    fill(local_toy)
    monkeypatch.setattr(shards, "checksum", lambda _: Anything())
    assert wrong_readings(local_toy.root, 300)


def test_a_segments_copy_is_verified_before_it_stands_in(local_toy):
    local_toy.update({"a": "an ant"})
    flip_word(segment := local_toy.segment()[0], b"an ant")  # it still parses
    local_toy.folder.put_copy(segment.name, segment.read_bytes())
    with pytest.raises(KilnError, match="is lost or damaged"):
        Cache(local_toy.root).info("a")


@pytest.mark.parametrize("harm", ["flip", "delete"])
def test_any_one_bookkeeping_file_comes_back_with_nothing_encoded(toy, harm):
    fill(toy, skip_index=True)
    before = contents(toy.root)
    names = sorted(name for name, (data, _) in before.items() if data and name.startswith(".kiln"))
    # A bucket is far slower, so there each harm gets its own sample of the files.
    for name in names[harm == "flip" :: 5] if in_bucket(toy.root) else names:
        toy.folder.delete(contents(toy.root).keys())
        for other, (data, _) in before.items():
            toy.file(other).write_bytes(data)
        flip_bit(toy.file(name), len(before[name][0]) // 2) if harm == "flip" else toy.file(
            name
        ).unlink()
        # The other ids are in no source now, so only the cache can remember them.
        toy.update({"twin": "text 5", "id2": "text 2"}, prune=False, skip_index=True)
        assert toy.encoded == [], name
        assert toy.repair().encoded == 0
        assert all(check.passed for check in verify(toy.folder, mark=False).checks()), name
        toy.assert_holds(ROWS | {"twin": "text 5", "id2": "text 2"}, version=toy.folder.current())
        toy.assert_holds(FIRST, version="first")


@pytest.mark.parametrize("part", ["head", "manifest", "segment", "copy"])
def test_status_sees_a_damaged_catalogue_whatever_its_time(toy, monkeypatch, part):
    def status():
        return cache_status("toy", toy.pipeline, toy.settings(ROWS))

    fill(toy)
    files = [toy.file(".kiln/head.json"), toy.manifest()[0], *toy.segment()]
    file = files[["head", "manifest", "segment", "copy"].index(part)]
    flip_bit(file, len(file.read_bytes()) // 2)
    monkeypatch.setattr(Folder, "published_ns", lambda _: 2**63)  # as when a disk decays
    assert (status().state, status().remedy) == ("stale", f"tensorkiln cache repair {toy.root}")
    assert toy.repair().restored == ["catalogue"]
    assert status().state == "fresh"


def test_with_both_copies_damaged_a_reader_names_the_file_and_repair_uses_the_index(toy):
    fill(toy)
    segment, copy = toy.segment()
    flip_bit(segment, 9)
    copy.unlink()
    with pytest.raises(segments.DamagedSegmentError, match=f"{segment.name} is lost or damaged"):
        Cache(toy.root).get("id0")
    with pytest.raises(KilnError, match=r"the tag 'first'.*Everything else is repaired"):
        toy.repair()
    toy.assert_holds(ROWS)
