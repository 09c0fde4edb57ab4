"""`cache ls` and `cache diff`."""

import subprocess
import sys
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.store.format.versions import open_version
from tensorkiln.store.upkeep.browse import changed_ids
from tests.store.bucket import in_a_bucket
from tests.store.toy import Toy, contents

ROWS = {"a/1": "an Ant", "a/2": "two\nlines\t\x1b[0m", "b[1]": "bear", "": ""}


def test_ls_gives_one_line_a_row(toy, cli):
    toy.update(ROWS)
    assert cli("cache", "ls", toy.root).out.splitlines() == [
        "''\t[0, 4]\t''",
        "a/1\t[6, 4]\tan Ant",
        "a/2\t[14, 4]\t'two\\nlines\\t\\x1b[0m'",
        "b[1]\t[4, 4]\tbear",
    ]


def test_ls_filters_and_takes_a_version(toy, cli):
    def ids(*arguments):
        result = cli("cache", "ls", toy.root, *arguments, "--json").json
        assert result["count"] == len(result["rows"])
        return [row["id"] for row in result["rows"]]

    toy.update(ROWS)
    cli("cache", "tag", toy.root, "june")
    toy.update({"c": "camel"})
    before = contents(toy.root)
    assert ids() == ["c"]
    assert ids("a/*", "--version", "june") == ["a/1", "a/2"]
    assert ids("*1*", "--version", "june") == ["a/1", "b[1]"]
    assert ids("b[1]", "--version", "june") == ["b[1]"]
    assert ids("--contains", "ant", "--version", "june") == ["a/1"]
    assert ids("--limit", 2, "--version", "june") == ["", "a/1"]
    assert ids("nobody") == []
    assert "None of the 1 id" in cli("cache", "ls", toy.root, "nobody").err
    assert "'june'" in cli("cache", "ls", toy.root, "--version", "july", status=2).err
    assert contents(toy.root) == before


def test_diff_names_what_changed_and_not_what_moved(toy, cli):
    def diff(*versions):
        result = cli("cache", "diff", toy.root, *versions, "--json").json
        return [result[how] for how in ("added", "changed", "removed")]

    toy.update(ROWS, shard_size=100)
    cli("cache", "tag", toy.root, "june")
    rows = {"a/1": "an asp", "b[1]": "bear", "": "", "z": "zebra", "c": "camel"}
    second = toy.update(rows, shard_size=100)["version"]
    assert diff("june") == diff("june", second) == [["c", "z"], ["a/1"], ["a/2"]]
    assert diff(second, "june") == [["a/2"], ["a/1"], ["c", "z"]]
    assert "2 added, 1 changed, 1 removed" in cli("cache", "diff", toy.root, "june").out
    assert "no version 'july'" in cli("cache", "diff", toy.root, "july", status=2).err

    cli("cache", "tag", toy.root, "june", "--delete")
    assert toy.gc(grace_hours=1).version != second
    assert diff(second) == [[], [], []]
    toy.update(rows, model="two", rebuild=True)
    assert diff(second) == [[], sorted(rows), []]
    assert "model: was 'one', is now 'two'" in cli("cache", "diff", toy.root, second).out


EDITS = st.dictionaries(st.sampled_from("abcdef"), st.sampled_from(["x", "fox"]))


@given(st.lists(EDITS, min_size=2, max_size=5))
def test_diff_equals_comparing_two_dictionaries(history):
    with in_a_bucket():
        toy, base = Toy(Path("cache")), dict.fromkeys("ABCDEFGH", "owl")
        names = [toy.update(base | rows, shard_size=9)["version"] for rows in history]
        last = open_version(toy.folder, names[-1])
        for name, old in zip(names, history, strict=True):
            new = history[-1]
            assert changed_ids(open_version(toy.folder, name), last) == {
                "added": sorted(new.keys() - old.keys()),
                "changed": sorted(id for id in new.keys() & old.keys() if new[id] != old[id]),
                "removed": sorted(old.keys() - new.keys()),
            }


def test_ls_ends_quietly_when_its_reader_leaves(local_toy):
    local_toy.update({f"{number:0200d}": "a" for number in range(1000)}, shard_size=1000)
    command = [sys.executable, "-m", "tensorkiln", "cache", "ls", local_toy.root]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"000")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
