import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import simplejpeg
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from tensorkiln import Cache
from tensorkiln.compute import products
from tensorkiln.store.format.rows import Row
from tensorkiln.vision.batches import by_shape
from tensorkiln.vision.latents.model import LatentModel
from tests.latents.vaes import as_input, error, make_vae, pipelines_latents
from tests.vision.helpers import picture, write_video


def assert_encodes(id, *frames, family="flux"):
    expected = pipelines_latents(family, make_vae(family), as_input(frames))
    assert error(Cache("cache").get(id), expected) < 1e-4


def test_a_picture_is_turned_scaled_and_cropped(latents):
    upright = picture(172, 96, 1)
    turned = upright.transpose(Image.Transpose.ROTATE_90)
    turned.getexif()[0x0112] = 6
    turned.save("photos/b.png", exif=turned.getexif())
    latents()
    info = Cache("cache").info("b.png")
    assert (info["bucket"], info["source_size"]) == ([80, 48], [172, 96])
    assert (info["scaled"], info["crop"]) == ([86, 48], [3, 0, 83, 48])
    halved = np.asarray(upright).reshape(48, 2, 86, 2, 3).mean((1, 3))
    assert_encodes("b.png", (halved[:, 3:83] + 0.5).astype(np.uint8))


def test_copies_are_added_without_encoding_the_rest_again(latents):
    latents()
    assert latents("--mirror").json["encoded"] == 1
    assert latents("--mirror", "--resolution", 64, 128).json["encoded"] == 2
    cache = Cache("cache")
    assert list(cache) == ["a.png", "a.png@128", "a.png@128@mirrored", "a.png@mirrored"]
    assert cache.info("a.png@128@mirrored")["bucket"] == [128, 128]
    assert_encodes("a.png@mirrored", ImageOps.mirror(picture(64, 64)))
    assert_encodes("a.png@128", picture(64, 64).resize((128, 128), Image.Resampling.LANCZOS))
    assert latents("--prune").json["removed"] == 3
    assert "resolution: was '64', is now '128'" in latents("--resolution", 128, status=2).err
    assert "rule: was 'musubi'" in latents("--bucket-rule", "kohya", status=2).err


def test_a_jpeg_is_decoded_once_for_all_of_its_copies(latents, monkeypatch):
    Path("photos/a.png").unlink()
    picture(200, 150).save("photos/a.jpg")
    monkeypatch.setattr(simplejpeg, "decode_jpeg", Mock(wraps=simplejpeg.decode_jpeg))
    monkeypatch.setattr(ImageFile.ImageFile, "load", Mock(side_effect=AssertionError))
    result = latents("--mirror", "--resolution", 64, 96).json
    assert (result["encoded"], simplejpeg.decode_jpeg.call_count) == (4, 1 + result["checked"])


def test_it_is_the_same_store(latents, cli):
    picture(90, 70, 1).save("photos/b.png")
    latents("--mirror")
    before = Cache("cache").tensors("b.png@mirrored")
    Path("photos/b.png").rename("photos/c.png")
    picture(64, 64, 2).save("photos/a.png")
    result = latents("--mirror", "--prune").json
    assert (result["encoded"], result["copied"], result["removed"]) == (2, 2, 2)
    for shard in Path("cache").glob("*.safetensors"):
        shard.unlink()
    cli("cache", "verify", "cache", status=1)
    assert cli("cache", "repair", "cache", "--compute-dtype=float32", "--json").json["encoded"] == 4
    torch.testing.assert_close(Cache("cache").tensors("c.png@mirrored"), before)


@pytest.mark.parametrize(
    ("flags", "same"), [((), True), (("--compute-dtype=bfloat16",), False)], ids=["auto", "given"]
)
def test_repair_computes_in_the_type_that_the_cache_was_made_in(
    latents, cli, monkeypatch, flags, same
):
    picture(90, 70, 1).save("photos/b.png")
    latents("--shard-size=1")
    before = {id: Cache("cache").get(id) for id in ("a.png", "b.png")}
    min(Path("cache").glob("*.safetensors")).unlink()
    monkeypatch.setattr(products, "rates", lambda: {"torch": 1, "numpy": 1, "bfloat16": 4})
    assert cli("cache", "repair", "cache", *flags, "--json").json["encoded"] == 1
    close = [torch.allclose(Cache("cache").get(id), one, atol=1e-5) for id, one in before.items()]
    assert all(close) == same


@pytest.mark.usefixtures("latents")
def test_an_update_computes_in_the_type_that_the_cache_was_made_in(cli, pipeline, monkeypatch):
    def said(out, bfloat16):
        monkeypatch.setattr(
            products, "rates", lambda: {"torch": 1, "numpy": 1, "bfloat16": bfloat16}
        )
        flags = "--model", pipeline("flux"), "--media=photos", "--resolution=64"
        return cli("embed-latents", *flags, "--out", out).err

    assert "in float32" in said("cache", bfloat16=1)
    picture(90, 70, 1).save("photos/b.png")
    assert "in float32" in said("cache", bfloat16=4)
    assert "in bfloat16" in said("another", bfloat16=4)


def test_a_dry_run_tells_the_buckets_and_needs_no_torch(latents, pipeline):
    picture(32, 32).save("photos/small.png")
    picture(512, 64).save("photos/strip.png")
    dry = latents("--dry-run").json
    assert dry["buckets"] == [
        {"bucket": [64, 64], "pictures": 2, "cropped": 0, "enlarged": 1},
        {"bucket": [128, 32], "pictures": 1, "cropped": 0.5, "enlarged": 0},
    ]
    code = "import sys; from tensorkiln.cli.main import main; main(sys.argv[1:])\n"
    code += "assert not {'torch', 'diffusers'} & set(sys.modules)"
    flags = "--model", pipeline("flux"), "--media=photos", "--out=cache", "--resolution=64"
    command = [sys.executable, "-c", code, "embed-latents", *flags, "--dry-run"]
    said = subprocess.check_output(command, text=True)
    for part in ("128 x 32         1    50.0%", "50% of 'strip.png'", "2.00 times", "12.3 kB"):
        assert part in said
    assert not Path("cache").exists()
    assert latents().json["bytes"] == dry["bytes"] == 3 * 2 * 16 * 64 * 4
    assert latents("--dry-run").json["buckets"] == dry["buckets"]


FRAMES = [np.asarray(picture(64, 64, seed)) for seed in range(23)]


@pytest.mark.parametrize(
    ("flags", "numbers", "dropped"),
    [
        ((), range(21), 2),
        (("--frames", 7), range(5), 18),
        (("--fps", 5), range(0, 18, 2), 3),
        (("--fps", 4, "--frames", 5), [0, 3, 5, 8, 10], 4),
        (("--fps", 30, "--frames", 1), [0], 22),
    ],
)
def test_a_clip_takes_a_count_and_a_rate(latents, flags, numbers, dropped):
    write_video("photos/clip.mkv", FRAMES, "ffv1", rate=10)
    assert latents(*flags, "--dry-run", model="wan").json["frames_dropped"] == dropped
    said = latents(*flags, model="wan").err
    assert f"the last {dropped} of" in said
    assert ("only 10 frames a second" in said) == (30 in flags)
    info = Cache("cache").info("clip.mkv")
    assert (info["frames_taken"], info["frames_dropped"]) == (len(numbers), dropped)
    assert_encodes("clip.mkv", *(FRAMES[number] for number in numbers), family="wan")


def test_pixels_that_are_not_square_are_as_wide_as_a_player_shows_them(latents):
    def stretch(stream):
        stream.codec_context.sample_aspect_ratio = 4

    write_video("photos/clip.mp4", FRAMES[:1], setup=stretch)
    latents(model="wan")
    info = Cache("cache").info("clip.mp4")
    assert (info["source_size"], info["bucket"]) == ([256, 64], [128, 32])


def test_what_a_vae_cannot_take_is_named(latents):
    write_video("photos/clip.mp4", FRAMES[:2])
    picture(64, 8).save("photos/thin.png")
    said = latents("--no-upscale", "--fps", 8, status=2).err
    for part in ("takes only images", "narrower than one bucket step", "--fps is not used"):
        assert part in said
    assert latents("--no-upscale", "--on-error", "skip").json["skipped"] == 2
    assert list(Cache("cache")) == ["a.png"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--resolution", "big"), "no resolution"),
        (("--resolution", 8), "below the bucket step"),
        (("--resolution", 64, "32x128"), "same area"),
        (("--bucket-step", 12), "stands for 8 pixels"),
        (("--min-side", 64), "need --bucket-rule kohya"),
        (("--bucket-rule", "kohya", "--min-side", 128), "not between"),
    ],
)
def test_wrong_options(latents, flags, message):
    assert message in latents(*flags, status=2).err


def test_a_file_with_the_name_of_a_copy_is_refused(latents):
    Path("list.csv").write_text("id,image\na,photos/a.png\na@mirrored,photos/a.png\n")
    assert "two pictures" in latents("--media", "list.csv", "--mirror", status=2).err


def test_batches_are_halved_when_memory_runs_out(latents, monkeypatch):
    encode = LatentModel.encode

    def cramped(model, batch):
        if len(batch["pixels"]) > 1:
            raise torch.OutOfMemoryError
        return encode(model, batch)

    for seed in range(1, 12):
        picture(64, 64, seed).save(f"photos/{seed}.png")
    monkeypatch.setattr(LatentModel, "encode", cramped)
    assert "Out of memory. Going on" in latents().err
    assert_encodes("7.png", picture(64, 64, 7))


@given(st.lists(st.integers(1, 40), max_size=200), st.integers(1, 60))
def test_batches_have_one_shape_and_few_wait(lengths, budget):
    taken, seen = [], []

    def items():
        for number, length in enumerate(lengths):
            assert sum(taken) - sum(row.length for row in seen) <= 16 * budget + 40
            taken.append(length)
            yield Row(str(number), "", "", length), {"pixels": torch.empty(length)}

    for batch in by_shape(items(), lambda: budget):
        (length,) = {row.length for row, _ in batch}
        assert len(batch) == 1 or len(batch) * length <= budget
        seen += [row for row, _ in batch]
    assert sorted(int(row.id) for row in seen) == list(range(len(lengths)))
