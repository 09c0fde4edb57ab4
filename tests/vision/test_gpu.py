"""A batch must never wait for the GPU. Without one, the `meta` device plays its part."""

from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional

from tensorkiln import Cache, MingImageEncoder
from tensorkiln.compute import devices
from tensorkiln.vision.ming import block, encoder, file_encoder
from tensorkiln.vision.ming.plain import PlainPass
from tests.vision.helpers import CLIPS, EXPECTED, IMAGES, MEDIA_FILES, MODEL
from tests.waits import GPU, META, MetaAsGpu, real_gpu_never_waiting

PATCHES, GRID, EMBEDS = (
    torch.cat([EXPECTED[f"{name}/{part}"] for name in IMAGES + CLIPS])
    for part in ("pixel_values", "grid_thw", "embeds")
)


@pytest.fixture
def flash(monkeypatch, request):
    """Counts the calls of variable-length attention, which the stand-in GPU has too."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(block, "varlen_attn", Mock(wraps=block.varlen_attn))
    return block.varlen_attn


@pytest.fixture
def embed(cli, tmp_path):
    common = ("--model", MODEL, "--media", MEDIA_FILES, "--out", tmp_path, "--json")
    return partial(cli, "embed-media", *common, "--video-min-pixels", 4096)


@pytest.fixture
def planned(embed, monkeypatch):
    """The arguments of a real run's encoder, and its rows."""
    spies = {}
    for name in ("__init__", "prepare"):
        spies[name] = spy = Mock(wraps=getattr(file_encoder.FileEncoder, name))
        monkeypatch.setattr(file_encoder.FileEncoder, name, lambda *args, spy=spy: spy(*args))
    embed("--device", "cpu", "--compute-dtype", "bfloat16", "--patch-budget", 100)
    return *spies["__init__"].call_args.args[1:], spies["prepare"].call_args.args[1]


def worst_cosine(embeds, expected=EMBEDS):
    return torch.cosine_similarity(embeds.float().cpu(), expected.float().cpu()).min()


@pytest.mark.parametrize(("dtype", "calls"), [("float32", 0), ("bfloat16", 4), ("float16", 4)])
def test_a_forward_pass_never_waits(flash, dtype, calls):
    model = MingImageEncoder(MODEL, "cpu", dtype).to(META)
    with MetaAsGpu():
        result = model(PATCHES, GRID)
    assert all(tensor.is_meta for tensor in result.values())
    assert (result["image_embeds"].shape, flash.call_count) == (EMBEDS.shape, calls)


def test_a_shard_never_waits_until_its_results_are_used(planned, flash, monkeypatch):
    setup, settings, rows = planned
    model, event = MingImageEncoder(MODEL, "cpu", "bfloat16").to(META), Mock()
    monkeypatch.setattr(file_encoder, "MingImageEncoder", lambda *_: model)
    monkeypatch.setattr(file_encoder, "PlainPass", Mock())
    monkeypatch.setattr(devices, "choose_device", lambda _: GPU)
    monkeypatch.setattr(devices, "announce", lambda *_: {})
    monkeypatch.setattr(torch.cuda, "Event", lambda blocking: event)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", event.synchronize)
    with MetaAsGpu():
        files = file_encoder.FileEncoder(setup, settings)
        results = files.encode(files.prepare(rows), lambda _: None)
    assert flash.called
    assert (event.record.call_count, event.synchronize.call_count) == (1, 0)
    assert [len(tensor) for tensor in results] == [row.length for row in rows]
    assert event.synchronize.call_count == 1


@pytest.mark.parametrize(
    "wait",
    [
        lambda patches: patches.sum().item(),
        lambda patches: patches.tolist(),
        lambda patches: patches.to("cpu"),
        lambda patches: bool(patches.isnan().any()),
        lambda patches: patches[patches > 0],
        lambda patches: patches[[0, 1]],
        lambda patches: torch.tensor([1], device=patches.device),
        lambda patches: GRID.to(patches.device, non_blocking=True),
        lambda patches: GRID.pin_memory().to(patches.device),
    ],
)
def test_a_planted_wait_is_caught(wait):
    model = MingImageEncoder(MODEL, "cpu", "float32").to(META)
    model.vision.merger.register_forward_hook(lambda _, __, merged: (wait(merged), merged)[1])
    with MetaAsGpu(), pytest.raises(RuntimeError, match=r"meta|pageable|data-independent"):
        model(PATCHES, GRID)


def test_transformers_own_positions_would_be_caught(monkeypatch):
    model = MingImageEncoder(MODEL, "cpu", "float32").to(META)
    monkeypatch.setattr(encoder.MingImageEncoder, "_positions", lambda *_: {})
    with MetaAsGpu(), pytest.raises(RuntimeError, match=r"meta|pageable"):
        model(PATCHES, GRID)


def test_variable_length_attention_is_given_each_pictures_bounds(monkeypatch):
    def one_at_a_time(query, key, value, bounds, key_bounds, longest, longest_key):
        assert bounds.dtype == torch.int32
        assert torch.equal(bounds, key_bounds)
        assert longest == longest_key == bounds.diff().max()
        pictures = [
            [tensor[start:end].transpose(0, 1) for tensor in (query, key, value)]
            for start, end in pairwise(bounds)
        ]
        heads = [functional.scaled_dot_product_attention(*picture) for picture in pictures]
        return torch.cat(heads, dim=1).transpose(0, 1)

    monkeypatch.setattr(block, "has_flash_attention", lambda *_: True)
    monkeypatch.setattr(block, "varlen_attn", Mock(wraps=one_at_a_time))
    embeds = MingImageEncoder(MODEL, "cpu", "float32")(PATCHES, GRID)["image_embeds"]
    assert block.varlen_attn.called
    assert (embeds - EMBEDS).abs().max() < 1e-5


def test_a_gpu_without_flash_attention_attends_by_runs(flash, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    model = MingImageEncoder(MODEL, "cpu", "float16").to(META)
    with MetaAsGpu():
        assert model(PATCHES, GRID)["image_embeds"].shape == EMBEDS.shape
    assert not flash.called


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_sizes_in_half_precision_match_the_original_and_never_wait(flash, dtype):
    model = MingImageEncoder(MODEL, "cuda", dtype)
    with real_gpu_never_waiting():
        embeds = model(PATCHES, GRID)["image_embeds"]
    assert flash.called == (torch.cuda.get_device_capability() >= (8, 0))
    assert worst_cosine(embeds) > 0.998
    as_one_picture = model(PATCHES, torch.tensor([[1, 2, len(PATCHES) // 2]]))["image_embeds"]
    assert worst_cosine(as_one_picture) < 0.998


@pytest.mark.gpu
def test_bfloat16_agrees_with_the_plain_pass_given_inputs_on_the_gpu():
    model = MingImageEncoder(MODEL, "cuda", "bfloat16")
    pictures = zip(PATCHES.split(GRID.prod(1).tolist()), GRID.tolist(), strict=True)
    plain = torch.cat([PlainPass(model)(patches, grid) for patches, grid in pictures])
    assert worst_cosine(model(PATCHES.cuda(), GRID.cuda())["image_embeds"], plain) > 0.998


@pytest.mark.gpu
def test_a_bfloat16_shard_is_queued_without_waiting(planned):
    setup, settings, rows = planned
    files = file_encoder.FileEncoder(setup, settings.model_copy(update={"device": "cuda"}))
    with real_gpu_never_waiting():
        results = files.encode(files.prepare(rows), lambda _: None)
    for row, tensor in zip(rows, results, strict=True):
        assert worst_cosine(tensor, EXPECTED[f"{row.id}/embeds"]) > 0.998


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_shards_in_a_row_match_the_original(embed, tmp_path, device):
    embed("--device", device, "--compute-dtype", "bfloat16", "--shard-size", 2)
    cache = Cache(tmp_path)
    assert worst_cosine(torch.cat([cache.get(name) for name in IMAGES + CLIPS])) > 0.998
