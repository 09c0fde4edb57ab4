import enum
import io
import pickle
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.checkpoints.plan import cut_into_shards
from tensorkiln.checkpoints.readers.dcp import read_index
from tensorkiln.checkpoints.readers.stored import covers_exactly
from tensorkiln.checkpoints.readers.tensors import read_tensor
from tensorkiln.checkpoints.sources import SourceFiles
from tests.checkpoints.runs import (
    LAST,
    flip_bit,
    load_with_torch,
    read_json,
    same_tensors,
    weights,
)

HEAD = "optim.state.lm_head.weight.param_ema"


def edit_metadata(run, change):
    path = run / LAST / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    change(metadata)
    path.write_bytes(pickle.dumps(metadata))


class Trap:
    """Unpickling it makes the file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_every_tensor_is_what_torch_reads(run):
    state, index = load_with_torch(run / LAST), read_index(run / LAST, SourceFiles())
    assert len(index) == 19 + 4 * 18 + 1
    for stored in index.values():
        expected = state
        for part in stored.path:
            expected = expected[int(part) if isinstance(expected, list) else part]
        assert torch.equal(read_tensor(stored), expected)


def test_only_the_needed_tensors_are_read(convert, run, out, export):
    for key, stored in read_index(run / LAST, SourceFiles()).items():
        for chunk in stored.chunks * (not key.endswith(("param_ema", "zL_init"))):
            with chunk.file.open("r+b") as file:
                file.seek(chunk.offset)
                file.write(bytes(chunk.length))
    assert convert().json["source"] == read_json(export / "conversion.json")["source"]
    assert same_tensors(weights(out), weights(export))


def test_metadata_as_python_3_11_2_pickles_it(convert, run, out, export, monkeypatch):
    def by_name(member, _):
        return getattr, (type(member), member.name)

    monkeypatch.setattr(enum.Enum, "__reduce_ex__", by_name)
    edit_metadata(run, lambda _: None)
    assert b"getattr" in (run / LAST / ".metadata").read_bytes()
    convert()
    assert same_tensors(weights(out), weights(export))


def test_metadata_runs_no_code(convert, run, tmp_path):
    (run / LAST / ".metadata").write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    assert "io.open, which is not allowed" in convert(status=2).err
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("piece", ["code", "one row for all"])
def test_a_piece_that_is_not_the_promised_tensor_is_refused(convert, run, tmp_path, piece):
    chunk, saved = read_index(run / LAST, SourceFiles())[HEAD].chunks[1], io.BytesIO()
    torch.save(Trap(tmp_path / "sprung") if piece == "code" else torch.ones(chunk.shape[1]), saved)
    with chunk.file.open("r+b") as file:
        file.seek(chunk.offset)
        file.write(saved.getvalue())

    def shorten(metadata):
        for index, place in metadata.storage_data.items():
            if (index.fqn, index.offset) == (HEAD, chunk.corner):
                place.length = saved.tell()

    edit_metadata(run, shorten)
    assert f"the piece of {HEAD}" in convert(status=2).err
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("kept", [0, 1, 20_000])
def test_cut_metadata_is_refused(convert, run, kept):
    path = run / LAST / ".metadata"
    path.write_bytes(path.read_bytes()[:kept])
    assert f"{path} is not usable" in convert(status=2).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "version", "2.0.0"), "format version 2"),
        (lambda m: m.state_dict_metadata[HEAD].chunks.pop(), "gap or overlap"),
        (lambda m: setattr([*m.storage_data.values()][-1], "relative_path", "../x"), "outside"),
        (
            lambda m: setattr([*m.storage_data.values()][-1], "transform_descriptors", ["z"]),
            "['z']",
        ),
    ],
)
def test_metadata_that_cannot_be_trusted_is_refused(convert, run, change, message):
    edit_metadata(run, change)
    assert message in convert(status=2).err


def test_a_missing_or_cut_rank_file_is_named_and_no_older_epoch_taken(convert, run, out):
    first, second = sorted((run / LAST).glob("*.distcp"))
    first.write_bytes(first.read_bytes()[:-1])
    second.unlink()
    error = convert(status=2).err
    assert "__0_0.distcp is cut short" in error
    assert "__1_0.distcp is missing" in error
    assert not out.exists()


@pytest.mark.parametrize("place", [0, 100, 5000])
def test_a_flipped_bit_in_the_source_is_noticed(convert, run, out, place):
    chunk = read_index(run / LAST, SourceFiles())[HEAD].chunks[1]
    flip_bit(chunk.file, chunk.offset + place)
    assert f"__1_0.distcp is damaged: the piece of {HEAD}" in convert(status=2).err
    assert not out.exists()


@given(st.lists(st.sets(st.integers(1, 5), min_size=1), max_size=3), st.data())
def test_exact_cover_agrees_with_painting_the_boxes(cuts, data):
    shape = tuple(map(max, cuts))
    grid = [
        (tuple(start for start, _ in box), tuple(end - start for start, end in box))
        for box in product(*(pairwise([0, *sorted(ends)]) for ends in cuts))
    ]
    assert covers_exactly(shape, grid)
    boxes = data.draw(st.lists(st.sampled_from(grid), max_size=len(grid) + 1))
    painted = np.zeros(shape, int)
    for corner, size in boxes:
        painted[tuple(slice(at, at + n) for at, n in zip(corner, size, strict=True))] += 1
    assert covers_exactly(shape, boxes) == (painted == 1).all()


@given(st.lists(st.integers(0, 50), min_size=1), st.integers(1, 100))
def test_shards_hold_everything_once_and_within_the_limit(sizes, limit):
    named = {f"t{number}": size for number, size in enumerate(sizes)}
    shards = cut_into_shards(named, limit)
    assert [name for names in shards.values() for name in names] == list(named)
    assert all(len(names) == 1 or sum(map(named.get, names)) <= limit for names in shards.values())
    assert sum(sizes) > limit or list(shards) == ["model.safetensors"]


def test_shards_with_an_index(convert, out, export):
    record = convert("--max-shard-size", "100kB").json
    index = read_json(out / "model.safetensors.index.json")
    assert set(index["weight_map"].values()) == {path.name for path in out.glob("*.safetensors")}
    assert record["shards"] == len(set(index["weight_map"].values())) == 3
    assert same_tensors(weights(out), weights(export))
