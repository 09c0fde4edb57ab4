"""A file is judged by its bytes: a whole one gives its picture, and a broken one is refused."""

import functools
import io
import random
import struct

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tensorkiln.media.errors import DamagedError, UnreadableError
from tensorkiln.media.formats.blanks import check_avif, check_webp
from tensorkiln.media.formats.jpeg import check_jpeg
from tensorkiln.media.formats.parts import find, joined
from tensorkiln.media.formats.png import check_png
from tensorkiln.vision.ming.media import Media
from tensorkiln.vision.ming.preprocessing import Preprocessing
from tests.vision import image_samples as images
from tests.vision.helpers import noise, write_video
from tests.vision.image_samples import JPEG, PNG, patched
from tests.vision.video_samples import FRAMES, video

RULES = Preprocessing(image_mean=(0.5,) * 3, image_std=(0.5,) * 3, video_min_pixels=4096, fps=10)
IMAGES = images.COMPRESSED | images.UNCHECKED
FRAGMENTS = {"movflags": "frag_keyframe+empty_moov"}
VIDEOS = {
    "h264.mp4": ("mp4", "libx264", {}),
    "hevc.mp4": ("mp4", "libx265", {}),
    "fragments.mp4": ("mp4", "libx264", FRAGMENTS),
    "late-fragments.mp4": ("mp4", "libx264", FRAGMENTS | {"start": 100}),
    "prores.mov": ("mov", "prores", {}),
    "h264.mkv": ("matroska", "libx264", {}),
    "late.mkv": ("matroska", "libx264", {"start": 100}),
    "sound.mkv": ("matroska", "libx264", {"sound": 5}),
    "live.mkv": ("matroska", "libx264", {"piped": True}),
    "vp9.webm": ("webm", "libvpx-vp9", {}),
    "mpeg4.avi": ("avi", "mpeg4", {}),
    "sound.avi": ("avi", "mpeg4", {"sound": 1}),
    "piped.avi": ("avi", "mpeg4", {"piped": True}),
    "clip.gif": ("gif", "gif", {}),
}
TRAILERS = [bytes(5000), b"some trailing words\n" * 9, random.Random(0).randbytes(3000), JPEG]


@functools.cache
def clip(name):
    format, codec, options = VIDEOS[name]
    return video(format, codec, **options)


@pytest.fixture
def probe(tmp_path):
    def run(data, kind="image"):
        (tmp_path / "file").write_bytes(data)
        return Media.probe(tmp_path / "file", kind, RULES)

    return run


@pytest.fixture
def read(probe, tmp_path):
    return lambda data, kind="image": probe(data, kind).decode(tmp_path / "file", RULES)


def by_pillow(data):
    image = Image.open(io.BytesIO(data)).convert("RGBA")
    paper = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(paper, image).convert("RGB"))[None]


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_is_whole_whatever_follows_it(read, name):
    for trailer in [b"", *TRAILERS]:
        assert np.array_equal(read(IMAGES[name] + trailer), by_pillow(IMAGES[name]))


@pytest.mark.parametrize("name", images.ODD)
def test_odd_metadata_and_padding_are_no_damage(read, name):
    plain, odd = images.ODD[name]
    assert np.array_equal(read(odd), by_pillow(plain))


@pytest.mark.parametrize("name", images.FLAT_IMAGES)
def test_the_zeros_of_a_flat_picture_are_no_damage(read, name):
    assert np.abs(read(images.FLAT_IMAGES[name]).astype(int) - 128).max() <= 2


@settings(max_examples=60)
@given(
    st.tuples(st.integers(1, 900), st.integers(1, 900)),
    st.sampled_from(["black", "white", "grey", (0, 0, 0, 0)]),
    st.tuples(st.floats(0, 1), st.floats(0, 1)),
    st.integers(1, 100),
    st.booleans(),
)
def test_a_detail_on_a_flat_ground_is_never_called_damaged(size, ground, place, quality, other):
    image = Image.new("RGBA", size, ground)
    corner = [int(share * side) for share, side in zip(place, size, strict=True)]
    image.paste(Image.fromarray(noise(40, 40)), corner)
    save = functools.partial(images.saved, quality=quality)
    jpeg = save("JPEG", image.convert("RGB"), optimize=True, progressive=other)
    assert check_jpeg(io.BytesIO(jpeg)) is None
    check_png(io.BytesIO(save("PNG", image.convert("1" if other else "LA"))))
    check_webp(io.BytesIO(save("WEBP", image, lossless=other, method=0)))
    check_avif(io.BytesIO(save("AVIF", image, speed=10, xmp=bytes(200))))


@pytest.mark.parametrize("name", IMAGES)
def test_a_cut_image_is_refused(read, name):
    data = IMAGES[name]
    for length in (40, *(len(data) * percent // 100 for percent in (30, 60, 90, 98))):
        with pytest.raises(DamagedError):
            read(data[:length])


@pytest.mark.parametrize("name", images.COMPRESSED)
def test_an_image_with_a_blank_end_or_middle_is_refused(read, name):
    data = IMAGES[name]
    for percent in (30, 50, 70, 88):
        start = len(data) * percent // 100
        for length in (len(data) - start, min(4096, len(data) // 10)):
            with pytest.raises(DamagedError):
                read(patched(data, start, bytes(length)))


@pytest.mark.parametrize("name", ["baseline.jpg", "progressive.jpg", "restarts.jpg"])
def test_an_end_marker_does_not_make_half_a_jpeg_whole(read, name):
    half = IMAGES[name][: len(IMAGES[name]) // 2]
    for rest in (b"", bytes(len(half))):
        with pytest.raises(DamagedError):
            read(half + rest + b"\xff\xd9")


def test_a_progressive_jpeg_that_lacks_its_last_scan_is_refused(read):
    data = IMAGES["progressive.jpg"]
    with pytest.raises(DamagedError, match="no end marker"):
        read(data[: data.rindex(b"\xff\xda")])


@pytest.mark.parametrize("name", ["stray-bytes.jpg", "jfif-version.jpg", "zero-scan-fields.jpg"])
def test_a_harmless_warning_does_not_hide_damage(read, name):
    _, odd = images.ODD[name]
    with pytest.raises(DamagedError):
        read(odd[:-3000] + b"\xff\xd9")


def test_a_png_with_a_flipped_bit_or_too_few_rows_is_refused(read):
    stored = images.saved("PNG", compress_level=0)
    with pytest.raises(DamagedError, match="incorrect data check"):
        read(patched(stored, 5000, bytes([stored[5000] ^ 1])))
    taller = images.chunk(b"IHDR", struct.pack(">2I5B", 256, 200, 8, 2, 0, 0, 0))
    with pytest.raises(DamagedError, match="ends early"):
        read(patched(PNG, 8, taller))


@pytest.mark.parametrize("name", VIDEOS)
def test_a_video_is_whole_whatever_follows_it(read, name):
    frames = read(clip(name), "video")
    errors = np.abs(frames[:, None].astype(int) - np.array(FRAMES)).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == list(range(len(FRAMES)))
    for trailer in TRAILERS:
        assert np.array_equal(read(clip(name) + trailer, "video"), frames)


@pytest.mark.parametrize("name", VIDEOS)
def test_a_video_that_is_cut_or_blank_is_refused(read, name):
    data = clip(name)
    with av.open(io.BytesIO(data)) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
    for packet in packets[1::6]:
        start = packet.pos + packet.size // 2
        broken = [data[:start], data[:start].ljust(len(data), b"\0")]
        for each in [*broken, patched(data, start, bytes(4096))[: len(data)]]:
            with pytest.raises(DamagedError):
                read(each, "video")


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_a_video_that_lacks_only_its_last_frame_is_refused(read, tmp_path, suffix):
    options = {"movflags": "faststart"} if suffix == "mp4" else {}
    path = write_video(tmp_path / f"a.{suffix}", FRAMES, "mpeg4", **options)
    with av.open(path) as container:
        last = max(packet.pos for packet in container.demux() if packet.size)
    with pytest.raises(DamagedError):
        read(path.read_bytes()[:last], "video")


@pytest.mark.parametrize("name", ["h264.mp4", "hevc.mp4"])
def test_a_blank_sector_within_one_frame_is_refused(read, name):
    with av.open(io.BytesIO(clip(name))) as container:
        packet = max(container.demux(), key=lambda packet: packet.size)
    with pytest.raises(DamagedError, match="is incomplete"):
        read(patched(clip(name), packet.pos + packet.size - 600, bytes(512)), "video")


def test_the_bytes_decide_between_image_and_video_except_for_a_gif(probe):
    assert probe(JPEG, "video").kind == "image"
    assert probe(clip("h264.mp4"), "image").kind == "video"
    assert [probe(clip("clip.gif"), kind).kind for kind in ("image", "video")] == ["image", "video"]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "it is empty"),
        (bytes(5000), "blank at its start"),
        (b"<!DOCTYPE html><title>404</title>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b'<?xml version="1.0"?>\n<svg/>', "SVG"),
        (b"The free encyclopedia", "not an image or a video"),
        (images.saved("PPM"), "Netpbm"),
        (images.saved("ICO"), "icon"),
        (video("mpegts", "libx264"), "MPEG stream. Convert it to MP4"),
        (video("flv", "flv"), "Flash video"),
        (video("mp4", "libx264", streams=0, sound=1), "no video stream"),
        (patched(JPEG, JPEG.index(b"\xff\xc0") + 4, b"\x0c"), "does not read this kind of JPEG"),
        (
            images.saved(
                "AVIF", exif=b"II*\0\x08\0\0\0\x01\0\x0f\x01\x02\0\x02\0\0\0a\0\0\0"
            ).replace(b"II*\0", b"junk"),
            "does not read this kind of AVIF",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("kind", ["image", "video"])
def test_any_other_file_is_called_what_it_is(read, data, words, kind):
    with pytest.raises(UnreadableError, match=words) as refusal:
        read(data, kind)
    assert "damaged" not in str(refusal.value)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "AVIF", "TIFF", "GIF"])
def test_further_frames_of_an_image_are_named_as_unused(probe, read, format):
    data = images.animated(format)
    assert "after the first" in probe(data).unused
    assert np.array_equal(read(data), by_pillow(data))
    assert probe(images.saved(format)).unused is None


def test_further_video_streams_are_named_as_unused(probe):
    assert "streams after the first" in probe(video("mp4", "mpeg4", streams=2)).unused


spans = st.builds(range, st.integers(0, 99), st.integers(0, 100))


@given(st.lists(spans | st.binary()), st.integers(0, 300), st.integers(-1, 300))
def test_joined_parts_read_as_their_concatenation(parts, start, count):
    data = bytes(range(100))
    expected = io.BytesIO(b"".join(map(bytes, parts)))
    file = joined(io.BytesIO(data), parts)
    assert file.seek(start) == expected.seek(start)
    assert (file.read(count), file.tell()) == (expected.read(count), expected.tell())


@given(st.integers(0, 6000), st.integers(0, 6000))
def test_a_match_is_found_across_the_blocks_that_are_read(position, start):
    data = b"x" * position + bytes(64) + b"x" * 99
    expected = position if start <= position else None
    assert find(io.BytesIO(data), bytes(64), range(start, len(data))) == expected
