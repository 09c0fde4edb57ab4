"""Whole files and folders under `--on-error skip`."""

import errno
import gzip
from pathlib import Path

import pytest

from tensorkiln import Cache
from tensorkiln.core.errors import InputError
from tensorkiln.sources.prompts import parse
from tests.core.test_sources import forbidden
from tests.prompts.conftest import pairs, read, write


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.json", '[{"id": "b", "prompt": "hen"}, {"id": "c"}, {"id": "d", "pro'),
        ("b.csv", 'id,prompt\nb,hen\nc,"open\nd,fox\n'),
        ("b.csv", "id,words\nb,hen\n"),
        ("b.csv.gz", gzip.compress(b"id,prompt\nb,hen\n", mtime=0)[:-6]),
        ("b.parquet", "PAR1"),
        ("b.jsonl", ""),
        ("b.jsonl", "version https://git-lfs.github.com/spec/v1\n"),
    ],
)
def test_a_table_that_cannot_be_read_is_skipped_whole(name, content):
    write("d/a.jsonl", {"a": "owl"})
    write(f"d/{name}", content)
    with pytest.raises(InputError, match=rf"--on-error skip:\n  d/{name}"):
        read("d")
    table = None
    for _ in ("parsed", "remembered"):
        table = read("d", on_error="skip", earlier=table)
        assert pairs(table) == [("a", "owl")]
        assert table.unread == [f"d/{name}"]
        assert [one.startswith(f"d/{name}") for one in table.skipped] == [True]


@pytest.mark.parametrize("closed", ["d/b.txt", "d/c.jsonl", "d/more"])
def test_what_may_not_be_read_is_skipped(closed):
    for name in ("d/a.txt", "d/b.txt", "d/more/x.txt"):
        write(name, "owl")
    write("d/c.jsonl", {"c": "hen"})
    assert len(read("d").rows) == 4
    with forbidden(closed):
        table = read("d", on_error="skip")
    assert (len(table.rows), table.unread) == (3, [closed])
    assert "Permission denied" in table.skipped[0]


def test_a_failing_disk_is_skipped_and_not_remembered(monkeypatch):
    def failing(*_):
        raise OSError(errno.EIO, "Input/output error")

    files = write("a.jsonl", {"a": "owl"}), "d"
    write("d/b.txt", "hen")
    with monkeypatch.context() as patch:
        patch.setattr(parse, "open_text", failing)
        table = read(*files, on_error="skip")
    assert table.unread == ["d/b.txt"]
    assert pairs(read(*files, earlier=table)) == [("a", "owl"), ("b", "hen")]


def test_skipping_everything_is_an_error():
    Path("d").symlink_to("unmounted")
    with pytest.raises(InputError, match="cannot be read:\n  d: this link"):
        read("d", on_error="skip")


def test_an_override_file_is_never_skipped():
    write("a.jsonl", {"a": "the old text"})
    with pytest.raises(InputError, match=r"cannot be skipped:\n  new\.json"):
        read("a.jsonl", overrides=write("new.json", '[{"id": "a", "pro'), on_error="skip")
    Path("new").symlink_to("unmounted")
    with pytest.raises(InputError, match="overrides cannot be listed"):
        read("a.jsonl", overrides="new", on_error="skip")


def test_pruning_spares_what_came_from_a_skipped_input(cli, tiny_model):
    def embed(*flags, status=0):
        paths = ("--prompts", "d", "--overrides", "new.jsonl", "--out", "cache")
        cli("embed", "--model", tiny_model(), *paths, "--prune", *flags, status=status)
        cache = Cache("cache")
        return {id: cache.info(id)["source"] for id in cache if id}

    write("d/a.jsonl", {"a": "owl", "gone": "elk"})
    write("d/b.jsonl", {"b": "hen", "c": "fox"})
    write("volume/x.jsonl", {"x": "yak"})
    write("new.jsonl", {"a": "an owl"})
    write("newer.jsonl", {"c": "a fox"})
    Path("d/linked").symlink_to("../volume")
    before = embed("--overrides", "newer.jsonl")
    assert before == {"a": "an owl", "gone": "elk", "b": "hen", "c": "a fox", "x": "yak"}

    write("d/a.jsonl", {"a": "owl"})
    write("d/b.jsonl", "")
    Path("volume").rename("away")
    assert embed("--overrides", "newer.jsonl", status=2) == before
    del before["gone"]
    assert embed("--overrides", "newer.jsonl", "--on-error", "skip") == before
