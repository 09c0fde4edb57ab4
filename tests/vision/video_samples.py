"""Whole videos of many kinds."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from tests.vision.helpers import noise

_SCENE = np.asarray(Image.fromarray(noise(24, 64)).resize((256, 96), Image.Resampling.BICUBIC))
FRAMES = [np.ascontiguousarray(_SCENE[:, 5 * index : 5 * index + 128]) for index in range(20)]
_QUIET = {"libx265": {"x265-params": "log-level=none:keyint=8:pools=1"}}
_PIXELS = {"mjpeg": "yuvj420p", "gif": "rgb8", "prores": "yuv422p10le", "png": "rgb24"}


class Pipe(io.RawIOBase):
    """A muxer cannot go back in it to write lengths, a duration or a frame count."""

    def __init__(self):
        self.data = b""

    def writable(self):
        return True

    def write(self, data):
        self.data += bytes(data)
        return len(data)


def video(format, codec, frames=FRAMES, *, start=0, sound=0, piped=False, streams=1, **options):
    """At 10 frames a second from the frame number `start`, with `sound` seconds of silence."""
    file = Pipe() if piped else io.BytesIO()
    with av.open(file, "w", format=format, options=options) as container:
        tracks = [
            container.add_stream(codec, rate=10, options={"g": "8"} | _QUIET.get(codec, {}))
            for _ in range(streams)
        ]
        for track in tracks:
            track.height, track.width = frames[0].shape[:2]
            track.pix_fmt = _PIXELS.get(codec, "yuv420p")
        audio = container.add_stream("aac", 8000) if sound else None
        for track in tracks:
            for index, pixels in enumerate(frames):
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                frame.pts, frame.time_base = start + index, Fraction(1, 10)
                container.mux(track.encode(frame))
            container.mux(track.encode())
        if audio:
            silence = np.zeros((2, 8000 * sound), np.float32)
            frame = av.AudioFrame.from_ndarray(silence, "fltp", "stereo")
            frame.sample_rate, frame.pts = 8000, 0
            container.mux([*audio.encode(frame), *audio.encode()])
    return file.data if piped else file.getvalue()
