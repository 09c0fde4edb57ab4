"""Tables, versions of many layers, and what a change costs."""

import math
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln import Cache, LengthSampler
from tensorkiln.core import sorting
from tensorkiln.storage.local import LocalFile
from tensorkiln.store.format import segments
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.tables import Table
from tensorkiln.store.format.versions import open_version
from tests.store.bucket import in_a_bucket
from tests.store.toy import Toy, assert_cache_holds, contents
from tests.tiny import write_prompts

# With all that could be mistaken for the start of a line.
KEYS = st.text('ab"\n[,]\\\0é🐈', max_size=3)
CHANGES = st.dictionaries(KEYS, st.none() | KEYS | st.lists(KEYS, max_size=2), max_size=12)


def tiny_segments():
    return patch.multiple(segments, BLOCK_BYTES=40, SEGMENT_BYTES=1000)


@given(st.lists(CHANGES, max_size=9), st.lists(KEYS, max_size=5))
def test_a_table_equals_a_dictionary_after_any_changes(history, others):
    with in_a_bucket(), tiny_segments():
        folder = Folder(Path("cache"))
        table, expected, past = Table(folder), {}, []
        for changes in history:
            records = [[key] if one is None else [key, one] for key, one in sorted(changes.items())]
            table = table.updated(records, len(records))
            expected = {key: one for key, one in (expected | changes).items() if one is not None}
            past.append((table.stored(), expected))
        for layers, held in past:
            table = Table(folder, layers)
            for key in {"", *others, *(key for changes in history for key in changes)}:
                assert table.get(key) == ([key, held[key]] if key in held else None)
                starting = [[one, held[one]] for one in sorted(held) if one.startswith(key)]
                assert list(table.records(key)) == starting


def test_layers_stay_few_and_records_are_seldom_rewritten():
    with in_a_bucket():
        folder = Folder(Path("cache"))
        table = Table(folder).updated(([f"{n:05d}", n] for n in range(5000)), 5000)
        [base], written = table.layers, 0
        for n in range(200):
            table = table.updated([[f"{n * 25:05d}+", n]], 1)
            written += sum(segment.summary.records for segment in table.layers[0])
            assert len(table.layers) <= 2 + math.log2(n + 1)
        assert table.layers[-1] == base
        assert written < 200 * math.log2(200)


@given(
    st.lists(
        st.dictionaries(KEYS, st.sampled_from(["x", "fox", "an owl"]), min_size=1),
        min_size=1,
        max_size=5,
    )
)
def test_every_way_of_reading_agrees_over_layers_and_spilled_sorts(history):
    with in_a_bucket(), tiny_segments(), patch.object(sorting, "RUN_BYTES", 1200):
        toy = Toy(Path("cache").absolute())
        base = {f"base{n}": f"text {n}" for n in range(12)}
        for rows in [{}, *history]:
            toy.update(base | rows, shard_size=9)
        rows, cache = base | history[-1], Cache(toy.root)
        assert_cache_holds(cache, rows)
        assert cache.lengths.tolist() == [len(rows[id]) for id in sorted(rows)]
        assert sorted(id for ids in LengthSampler(cache, 3) for id in ids) == sorted(
            rows.keys() - {""}
        )
        for text in ("x", "fox", "an owl", "text 3"):
            first = min((id for id in rows if rows[id] == text), default=None)
            assert cache._rows.id_of(text) == first


def test_old_versions_cost_what_they_changed(local_toy):
    toy = local_toy

    def size():
        return sum(len(data) for data, _ in contents(toy.root).values())

    rows = {f"id{n:04d}": f"text {n}" for n in range(3000)}
    first, before = toy.update(rows, shard_size=500, skip_index=True)["version"], size()
    for n in range(30):
        toy.update(rows := rows | {f"id{n * 97:04d}": f"edit {n}"}, skip_index=True)
    assert size() < 1.1 * before
    assert len(Cache(toy.root, first)) == 3000


@pytest.mark.parametrize("change", ["add", "edit", "remove"])
def test_a_small_file_reads_a_small_part_of_a_large_cache(
    cli, tiny_model, tmp_path, monkeypatch, change
):
    def embed():
        paths = ["--model", tiny_model(), "--prompts", tmp_path / "p", "--out", tmp_path / "cache"]
        return cli("embed", *paths, "--prune", "--skip-index", "--template=none", "--json").json

    def counted(file, offset, count, read=LocalFile.read):
        counts.append(count)
        return read(file, offset, count)

    write_prompts(tmp_path / "p/large.jsonl", {f"id{n:05d}": f"{n % 9}" for n in range(10_000)})
    small = write_prompts(tmp_path / "p/small.jsonl", {"id05000+": "a fox"})
    embed()
    folder, counts = Folder(tmp_path / "cache"), []
    base = open_version(folder, folder.current()).table.stored()
    if change == "remove":
        small.unlink()
    else:
        write_prompts(
            small,
            {"id05000+": "a hen"} if change == "edit" else {"id05000+": "a fox", "id00007+": "3"},
        )
    monkeypatch.setattr(LocalFile, "read", counted)
    result = embed()
    assert result["added"] + result["changed"] + result["removed"] == 1
    assert open_version(folder, folder.current()).table.stored()[-1:] == base
    assert sum(counts) < base[0][0].size / 4
