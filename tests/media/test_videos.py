import tracemalloc
from threading import Event

import av
import numpy as np
import pytest
from PIL import Image

from tensorkiln.media.errors import UnreadableError
from tensorkiln.media.videos import Clip, decode_video, first_frame, frame_indices, probe_video
from tests.vision.helpers import cut, grey_frames, noise, write_video


def numbers_of(frames):
    return [round(frame.mean() / 8) for frame in frames]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mov", "libx264"),
        ("a.mkv", "libx264"),
        ("vp8.webm", "libvpx"),
        ("vp9.webm", "libvpx-vp9"),
        ("a.avi", "mpeg4"),
    ],
)
@pytest.mark.parametrize(("count", "taken"), [(1, [0]), (25, [0, 6, 12, 18, 24])])
def test_containers_give_the_right_frames(tmp_path, name, codec, count, taken):
    path = write_video(tmp_path / name, grey_frames(count), codec)
    clip = probe_video(path)
    assert (clip.height, clip.width, clip.frame_count) == (64, 96, count)
    assert count == 1 or clip.frame_rate == 10
    assert numbers_of(decode_video(path, count, len(taken), 32, 64)) == taken


def test_a_gif_keeps_its_timing_and_is_put_on_white(tmp_path):
    frames = [Image.new("RGBA", (32, 32)) for _ in range(4)]
    for index, frame in enumerate(frames):
        frame.paste((8 * index,) * 3 + (255,), (0, 0, 16, 32))
    path = tmp_path / "a.gif"
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=500, disposal=2)
    assert probe_video(path) == Clip(32, 32, 4, 2.0)
    decoded = decode_video(path, 4, 4, 32, 32)
    assert numbers_of(decoded[:, :, :16]) == [0, 1, 2, 3]
    assert (decoded[:, :, 16:] == 255).all()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_rate_is_the_average_over_the_timestamps(tmp_path, name):
    times = [*range(0, 200, 20), *range(200, 4200, 400)]
    path = write_video(tmp_path / name, grey_frames(20), "mpeg4", rate=50, milliseconds=times)
    clip = probe_video(path)
    assert clip.frame_count == 20
    assert 20 / 4.2 <= clip.frame_rate <= 20 / 3.8


def test_rounded_timestamps_do_not_change_the_rate(tmp_path):
    assert probe_video(write_video(tmp_path / "a.mkv", grey_frames(31), rate=24)).frame_rate == 24


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_phone_video_is_turned_upright(tmp_path, degrees, mirrored):
    stored = np.zeros((64, 96, 3), np.uint8)
    stored[:16, :32] = 255

    def setup(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    path = write_video(tmp_path / "a.mov", [stored] * 2, setup=setup)
    shown = np.rot90(stored, degrees // 90)[:, :: -1 if mirrored else 1]
    clip = probe_video(path)
    assert (clip.height, clip.width) == shown.shape[:2]
    assert np.array_equal(decode_video(path, 2, 2, *shown.shape[:2])[1] > 128, shown > 128)


def test_frames_trimmed_by_an_edit_list_do_not_count(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", grey_frames(20))
    with av.open(whole) as source, av.open(tmp_path / "trimmed.mp4", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                shift = int(1 / packet.time_base / 2)
                packet.pts, packet.dts, packet.stream = (
                    packet.pts - shift,
                    packet.dts - shift,
                    stream,
                )
                target.mux(packet)
    assert probe_video(tmp_path / "trimmed.mp4") == Clip(64, 96, 15, 10.0)
    assert numbers_of(decode_video(tmp_path / "trimmed.mp4", 15, 3, 32, 32)) == [5, 12, 19]


def test_more_packets_than_frames_still_spreads_over_the_clip(tmp_path):
    path = write_video(tmp_path / "a.mp4", grey_frames(9))
    assert numbers_of(decode_video(path, 12, 3, 32, 32)) == [0, 4, 8]


def test_a_longer_sound_track_is_not_taken_for_a_cut(tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        video, sound = container.add_stream("mpeg4", rate=10), container.add_stream("flac", 8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 64_000), np.int16), layout="stereo")
        silence.sample_rate, silence.pts = 8000, 0
        for pixels in grey_frames(10):
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux([*video.encode(), *sound.encode(silence), *sound.encode()])
    clip = probe_video(tmp_path / "a.mkv")
    assert (clip.frame_count, clip.frame_rate) == (10, 10)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "mpeg4", {}),
        ("streamed.mp4", "mpeg4", {"movflags": "faststart"}),
        ("a.mkv", "mpeg4", {}),
        ("a.avi", "mpeg4", {}),
        ("a.gif", "gif", {}),
    ],
)
@pytest.mark.parametrize("share", [0, 0.3, 0.75])
def test_a_cut_video_is_refused(tmp_path, name, codec, options, share):
    frames = [noise(64, 64, seed) for seed in range(30)]
    path = cut(write_video(tmp_path / name, frames, codec, **options), share)
    with pytest.raises(UnreadableError):
        probe_video(path)


def test_a_playlist_does_not_lead_to_other_files(tmp_path):
    write_video(tmp_path / "other.mp4", grey_frames(2))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(UnreadableError, match="it is a playlist"):
        probe_video(tmp_path / "list.mp4")
    with pytest.raises(UnreadableError):
        first_frame(tmp_path / "list.mp4", 64, 96)


def test_a_long_video_needs_no_more_memory_than_a_short_one(tmp_path):
    def peak_bytes(count):
        path = write_video(tmp_path / f"{count}.mp4", grey_frames(1, 128, 128) * count, "mpeg4")
        tracemalloc.start()
        decode_video(path, probe_video(path).frame_count, 4, 128, 128)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(1000) < 1.5 * peak_bytes(10)


def test_decoding_can_be_stopped(tmp_path):
    stop = Event()
    stop.set()
    with pytest.raises(InterruptedError):
        decode_video(write_video(tmp_path / "a.mp4", grey_frames(2)), 2, 2, 32, 32, stop)


def test_indices_are_truncated():
    assert frame_indices(12, 5) == [0, 2, 5, 8, 11]


def solid_clip(path, codec, pixels, rgba, space=None, **options):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=10, options=options)
        stream.width, stream.height, stream.pix_fmt = 96, 64, pixels
        frame = av.VideoFrame.from_ndarray(np.full((64, 96, 4), rgba, np.uint8), "rgba")
        container.mux(stream.encode(frame.reformat(format=pixels, dst_colorspace=space)))
        container.mux(stream.encode())
    return path


def test_the_colour_matrix_is_the_files_own(tmp_path):
    def red(matrix, space):
        options = {"x264-params": f"colormatrix={matrix}"}
        path = tmp_path / f"{matrix}.mp4"
        solid_clip(path, "libx264", "yuv420p", (200, 30, 30, 255), space, **options)
        return first_frame(path, 64, 96)

    assert np.allclose(red("bt709", "ITU709"), (200, 30, 30), atol=4)
    assert not np.allclose(red("smpte170m", "ITU709"), (200, 30, 30), atol=4)
    with pytest.raises(UnreadableError, match="its colour space is YCgCo"):
        red("YCgCo", None)


def test_a_transparent_webm_is_put_on_white(tmp_path):
    path = solid_clip(tmp_path / "a.webm", "libvpx-vp9", "yuva420p", (200, 30, 30, 0))
    assert decode_video(path, 1, 1, 64, 96).min() > 250
