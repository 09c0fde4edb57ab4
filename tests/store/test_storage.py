"""What the store relies on, of each storage."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tensorkiln.store
from tensorkiln import KilnError
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.versions import open_version
from tensorkiln.store.write.commit import commit


def test_files_are_written_listed_read_and_deleted(toy):
    storage = toy.folder.storage
    assert (storage.list(""), storage.stat("a/b")) == ({}, None)
    storage.write("a/b", [b"one", memoryview(b"two")])
    assert (list(storage.list("")).count("a/"), storage.list("a/")["b"].size) == (1, 6)
    assert (storage.open("a/b").read(4, 9), bytes(storage.open("a/b").whole())) == (
        b"wo",
        b"onetwo",
    )
    storage.delete(["a/b", "absent"])
    with pytest.raises(FileNotFoundError):
        storage.open("a/b").read(0, 1)


def test_a_failed_write_leaves_the_old_file(toy):
    def parts():
        yield b"half"
        raise KeyboardInterrupt

    toy.folder.storage.write("a", [b"old"])
    with pytest.raises(KeyboardInterrupt):
        toy.folder.storage.write("a", parts())
    assert toy.folder.read("a") == b"old"


def test_of_racing_conditional_writes_one_wins(toy):
    storage, old = toy.folder.storage, None
    with ThreadPoolExecutor(8) as pool:
        for turn in range(10):
            new = [b"%d %d" % (turn, writer) for writer in range(8)]
            won = list(pool.map(storage.swap, ["a"] * 8, [old] * 8, new))
            old = toy.folder.read("a")
            assert (sum(won), old) == (1, new[won.index(True)])


def test_a_writer_that_lost_its_lease_cannot_undo_anothers_commit(toy):
    first = toy.update({"a": "ant"})["version"]
    toy.update({"b": "bear"})
    with pytest.raises(KilnError, match="Another writer published"):
        commit(toy.folder, open_version(toy.folder, first), replaces=first)
    toy.assert_holds({"b": "bear"})


def test_a_commit_that_is_overtaken_at_its_last_step_says_so(toy, monkeypatch):
    versions = [toy.update({id: "a text"})["version"] for id in "abc"]
    first, second = (open_version(toy.folder, version) for version in versions[:2])

    def overtake(*_):
        monkeypatch.setattr(Folder, "put_copy", put_copy)
        commit(toy.folder, second, replaces=versions[2])

    put_copy = Folder.put_copy
    monkeypatch.setattr(Folder, "put_copy", overtake)
    with pytest.raises(KilnError, match="Another writer published"):
        commit(toy.folder, first, replaces=versions[2])
    assert toy.folder.current() == second.version


def test_a_lease_is_free_only_once_its_holder_has_left(toy):
    storage = toy.folder.storage
    for holding in (storage.lease, storage.try_lease):
        with holding("a"), storage.try_lease("a") as taken:
            assert not taken
        with storage.try_lease("a") as taken:
            assert taken


def test_the_store_does_no_input_or_output_of_its_own():
    calls = r"\b(fcntl|shutil|mmap|core\.atomic|core\.locks|os\.(?!path\.abs|PathLike))"
    files = Path(tensorkiln.store.__file__).parent.rglob("*.py")
    assert [file.name for file in files if re.search(calls, file.read_text())] == []
