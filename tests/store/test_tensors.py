"""Rows of named tensors, and int8."""

import json
import zlib
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from tensorkiln import Cache, KilnError
from tensorkiln.core.files.headers import ALL_DTYPES
from tensorkiln.store.format import tensors
from tensorkiln.store.format.rows import TensorType
from tensorkiln.store.format.tensors import from_bytes, to_bytes
from tensorkiln.store.pipeline import Measure
from tests.store.toy import File, flip_bit, place_of
from tests.tiny import PROMPTS, assert_holds, error, reference, write_prompts
from tests.vision.helpers import EXPECTED, MEDIA_FILES, MODEL

TYPES = [
    TensorType("mean", "float16", [3, "height", "width"]),
    TensorType("mask", "bool", ["length"]),
    TensorType("scalar", "float64", []),
    TensorType("nothing", "int32", [0, 2]),
    *(TensorType(dtype, dtype, ["length", 1]) for dtype in ALL_DTYPES),
]
ROWS = {"a": "ant", "b": "bear", "twin": "ant", "e": ""}


def sizes_of(text):
    return {"length": len(text), "height": 1 + len(text) % 2, "width": 5}


def tensors_of(text):
    generator, sizes = torch.Generator().manual_seed(zlib.crc32(text.encode())), sizes_of(text)
    return {
        # Every other value, so that none is contiguous.
        kind.name: torch.randint(
            0, 9, [*(sizes.get(n, n) for n in kind.shape), 2], generator=generator
        ).to(getattr(torch, kind.dtype))[..., 0]
        for kind in TYPES
    }


def with_named_tensors(toy):
    def inspect(*arguments):
        def measure(rows):
            return [Measure(len(row.source), None, sizes_of(row.source)) for row in rows]

        return replace(toy._inspect(*arguments), tensors=TYPES, measure=measure)

    def encode(texts, _):
        toy.encoded += texts
        return list(map(tensors_of, texts))

    toy.pipeline, toy.encode = replace(toy.pipeline, inspect=inspect), encode
    return toy


def same(one, other):
    values = (tensor.to(torch.complex128) for tensor in (one, other))
    return (one.dtype, one.shape) == (other.dtype, other.shape) and torch.equal(*values)


def assert_all_there(toy, rows):
    cache = Cache(toy.root)
    for id, text in rows.items():
        found, expected = cache.tensors(id), tensors_of(text)
        assert list(found) == list(expected)
        assert all(same(found[name], expected[name]) for name in found)
        assert same(cache.get(id), expected["mean"])


def test_rows_of_any_tensors_are_stored_copied_repacked_and_repaired(toy, cli):
    with_named_tensors(toy).update(ROWS, shard_size=100)
    toy.update(ROWS | {"copy": "bear"}, shard_size=100)
    assert toy.encoded == []
    assert toy.gc().new_shards == 1
    assert_all_there(toy, ROWS | {"copy": "bear"})

    row = Cache(toy.root)._find("a")[0]
    flip_bit(File(toy.folder, row.file), row.places[1][0])
    assert same(Cache(toy.root).get("a"), tensors_of("ant")["mean"])
    with pytest.raises(KilnError, match="checksum, so 'a'"):
        Cache(toy.root).tensors("a")
    assert toy.repair().ids == ["a"]
    assert_all_there(toy, ROWS)
    [listed] = cli("cache", "ls", toy.root, "b", "--json").json["rows"]
    assert (listed["shape"], listed["shapes"]["mask"]) == ([3, 1, 5], [4])
    assert "tensor mean: [3, height, width] float16" in cli("cache", "info", toy.root).out


def test_safetensors_reads_them_and_the_main_one_has_the_id(local_toy):
    with_named_tensors(local_toy).update(ROWS)
    for id, name in json.loads((local_toy.root / "index.json").read_text()).items():
        with safe_open(local_toy.root / name, "pt") as shard:
            for kind, expected in tensors_of(ROWS[id]).items():
                assert same(shard.get_tensor(id if kind == "mean" else f"{id}\x1f{kind}"), expected)


def test_a_batch_pads_only_the_first_axis(toy):
    with_named_tensors(toy).update(ROWS)
    assert Cache(toy.root).batch(["a", "twin"])[0].shape == (2, 3, 2, 5)
    with pytest.raises(ValueError, match=r"'b' has the shape \[3, 1, 5\]"):
        Cache(toy.root).batch(["a", "b"])


@pytest.mark.parametrize(
    ("change", "check"),
    [
        ({"extra": torch.zeros(1)}, "shapes"),
        ({"mask": torch.zeros(3)}, "shapes"),
        ({"scalar": torch.tensor(torch.nan).double()}, "finite"),
    ],
)
def test_every_tensor_of_a_row_is_checked(toy, change, check):
    with_named_tensors(toy).encode = lambda *_: [tensors_of("ant") | change]
    with pytest.raises(KilnError, match=f"{check}: FAILED"):
        toy.update({"a": "ant"})


def test_an_id_cannot_take_the_name_of_a_tensor(toy):
    with pytest.raises(KilnError, match="Give it another"):
        with_named_tensors(toy).update({"a": "ant", "a\x1fmask": "asp"})


def through_int8(tensor):
    kind = TensorType.stored_as("states", "int8", tensor.shape)
    data = to_bytes(tensor, kind)
    assert len(data) == kind.stored_bytes(tensor.shape)
    return from_bytes(bytearray(data), kind, tensor.shape)


@given(
    st.lists(st.integers(0, 3), max_size=2),
    st.integers(1, 100),
    st.sampled_from([0, 1e-30, 1e-3, 1, 1e30]),
)
def test_int8_keeps_each_value_within_a_step_of_its_own_group(lead, width, size):
    generator = torch.Generator().manual_seed(width)
    tensor = (size * torch.randn(*lead, width, generator=generator) ** 3).bfloat16()
    found = through_int8(tensor)
    assert (found.dtype, found.shape, found.is_contiguous()) == (torch.bfloat16, tensor.shape, True)
    for got, given_ in zip(
        found.double().split(32, -1), tensor.double().split(32, -1), strict=True
    ):
        # Half a step for the integer, and as much again for rounding the product to bfloat16.
        assert ((got - given_).abs() <= 1.01 * given_.abs().amax(-1, keepdim=True) / 127).all()


def test_int8_does_not_wrap_around_where_its_scale_has_lost_digits():
    tiny = torch.linspace(1e-38, 4e-38, 50).bfloat16()[:, None]
    assert (through_int8(tiny) >= 0).all()


def test_an_int8_cache_is_read_as_floats_and_has_no_index(embed, cli, tiny_model, tmp_path):
    root = tmp_path / "cache"
    assert embed(PROMPTS, "--store-dtype", "int8").json["checked"] == 1
    assert not (root / "index.json").exists()
    assert_holds(Cache(root), tiny_model(), PROMPTS, limit=0.02)
    assert embed({"twin": PROMPTS["hen"]}, "--store-dtype", "int8").json["encoded"] == 0
    assert torch.equal(Cache(root)["twin"], Cache(root)["hen"])
    assert Cache(root).batch(["hen", "long"])[0].dtype == torch.bfloat16
    assert cli("cache", "info", root, "--json").json["layout"]["dtype"] == "int8"
    flip_bit(*place_of(root, "fox"))  # in a scale
    assert cli("cache", "repair", root, "--compute-dtype", "float32", "--json").json["encoded"] == 1
    cli("cache", "verify", root)
    assert embed(None, "--store-dtype", "int8").json["shards"] == 0
    assert "store_dtype: was 'int8'" in embed(None, status=2).err


def test_media_can_be_int8_too(cli, tmp_path):
    flags = ["--media", MEDIA_FILES / "small.png", "--out", tmp_path / "cache"]
    cli("embed-media", "--model", MODEL, *flags, "--store-dtype=int8", "--compute-dtype=float32")
    found = Cache(tmp_path / "cache").tensors("small.png")["embeds"]
    assert 0.001 < error(found, EXPECTED["small.png/embeds"]) < 0.02


@pytest.mark.hub
def test_int8_on_a_real_model_is_small_and_close(cli, tmp_path, monkeypatch):
    model, sizes = "HuggingFaceTB/SmolLM2-135M-Instruct", {}
    prompts = write_prompts(tmp_path / "prompts.jsonl", PROMPTS)
    for dtype in ("bfloat16", "int8"):
        flags = ["--out", tmp_path / dtype, "--store-dtype", dtype, "--compute-dtype", "float32"]
        cli("embed", "--model", model, "--prompts", prompts, *flags)
        sizes[dtype] = sum(path.stat().st_size for path in (tmp_path / dtype).glob("shard-*"))
    assert sizes["int8"] < 0.56 * sizes["bfloat16"]
    expected, cache = reference(model, PROMPTS.values()), Cache(tmp_path / "int8")
    assert max(map(error, map(cache.get, PROMPTS), expected)) < 0.02

    monkeypatch.setattr(tensors, "INT8_GROUP", 576)  # the control: one scale for a whole token
    kind = TensorType.stored_as("states", "int8", [])
    coarse = [from_bytes(bytearray(to_bytes(one, kind)), kind, one.shape) for one in expected]
    assert max(map(error, coarse, expected)) > 0.02
