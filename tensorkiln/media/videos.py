"""Video files as a few upright 8-bit RGB frames. One source frame is in memory at a time."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from threading import Event
from typing import Any, BinaryIO

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.video.stream import VideoStream
from numpy.typing import NDArray
from PIL import Image

from tensorkiln.core.files.members import Readable
from tensorkiln.media.errors import DamagedError, UnreadableError, require_within_limits
from tensorkiln.media.formats.containers import check_avi, check_gif, check_matroska
from tensorkiln.media.formats.identify import VIDEO_FORMATS, opened_media
from tensorkiln.media.formats.parts import file_size
from tensorkiln.media.memory import room_for
from tensorkiln.media.pixels import resized_frame, resized_image

_CONTAINER_CHECKS: dict[str, Callable[[BinaryIO], bool]] = {
    "Matroska": check_matroska,
    "AVI": check_avi,
    "GIF": check_gif,
}
# Whatever else FFmpeg may take a file for, it opens no other file and no URL.
_OPEN_OPTIONS = {"format_whitelist": "mov,matroska,avi,gif", "protocol_whitelist": "file"}
# A decoder holds several frames, each about half the size of an image's pixels.
_IMAGES_A_DECODER = 3
_MISSING_SECONDS_ALLOWED = 0.5
# These codecs escape every third zero in a row, and their decoders overlook a blank stretch.
_CODECS_WITHOUT_ZERO_RUNS, _BLANK_SECTOR = ("h264", "hevc"), bytes(512)
# FFmpeg's own decoders drop a WebM's transparency.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# By their numbers in H.273. Some encoders write the reserved one, and players take it as BT.601.
_RESERVED_COLOUR_SPACE = 3
_UNCONVERTIBLE_COLOUR_SPACES = {8: "YCgCo", 10: "BT.2020 with constant luminance", 14: "ICtCp"}


@dataclass(frozen=True)
class Clip:
    height: int
    width: int
    frame_count: int
    frame_rate: float
    unused: str | None = None
    pixel_aspect: float = 1.0
    """How much wider than high a player shows each upright pixel."""


def probe_video(path: Readable) -> Clip:
    """Counts packets, as headers often lack a frame count. Only the first frame is decoded."""
    with opened_media(path) as (file, format):
        if format not in VIDEO_FORMATS:
            raise UnreadableError("it is an image")
        complete = format in _CONTAINER_CHECKS and _CONTAINER_CHECKS[format](file)
        size = file_size(file)
    with _opened(path) as (container, stream):
        aspect = float(stream.sample_aspect_ratio or 1)
        stored_width = stream.width
        frame_count, frame_rate = _count_frames(container, stream, complete=complete)
        if format == "MP4":
            _require_indexed_frames(stream, size)
        unused = "the video streams after the first" if _video_streams(container)[1:] else None
    height, width = frame_size(path)
    aspect = aspect if width == stored_width else 1 / aspect
    return Clip(height, width, frame_count, frame_rate, unused, aspect)


def frame_size(path: Readable) -> tuple[int, int]:
    """The upright height and width."""
    with _decoding(path) as frames:
        for frame in frames:
            _require_convertible(frame)
            sideways = _is_sideways(_display_matrix(frame))
            return (frame.width, frame.height) if sideways else (frame.height, frame.width)
    raise UnreadableError("it has no frames")


def first_frame(path: Readable, height: int, width: int) -> NDArray[np.uint8]:
    """For people to look at: it is resized as an image is, which needs no torch."""
    with _decoding(path) as frames:
        for frame in frames:
            picture = Image.fromarray(_upright(_pixels(frame), _display_matrix(frame)))
            return np.array(resized_image(picture, 1, height, width))
    raise UnreadableError("it has no frames")


def frame_indices(frame_count: int, taken: int) -> list[int]:
    return [int(index) for index in np.linspace(0, frame_count - 1, taken)]


def decode_video(
    path: Readable, frame_count: int, taken: int, height: int, width: int, stop: Event | None = None
) -> NDArray[np.uint8]:
    """Evenly spaced frames, as [taken, height, width, 3]."""
    frames = np.empty((taken, height, width, 3), np.uint8)

    def fill(count: int) -> int:
        indices = np.array(frame_indices(count, taken))

        def take(number: int, pixels: NDArray[np.uint8]) -> None:
            frames[indices == number] = resized_frame(pixels, height, width)

        return read_frames(path, set(indices), take, stop)

    decoded = fill(frame_count)
    # A packet need not give a frame: VP8 hides some, and a stream may start between key frames.
    if decoded != frame_count and (decoded == 0 or fill(decoded) != decoded):
        raise UnreadableError("its frames cannot be decoded")
    return frames


def read_frames(
    path: Readable,
    wanted: Container[int],
    take: Callable[[int, NDArray[np.uint8]], None],
    stop: Event | None = None,
    most: int | None = None,
) -> int:
    """`take` gets each wanted frame, upright, as RGB or RGBA. Returns how many were decoded."""
    decoded = 0
    with _decoding(path) as decoder:
        for frame in islice(decoder, most):
            if stop is not None and stop.is_set():
                raise InterruptedError
            if frame.is_corrupt:
                raise DamagedError(f"frame {decoded:,} has errors")
            if decoded == 0:
                matrix = _display_matrix(frame)
            if decoded in wanted:
                take(decoded, _upright(_pixels(frame), matrix))
            decoded += 1
    return decoded


@contextmanager
def _opened(path: Readable) -> Iterator[tuple[InputContainer, VideoStream]]:
    try:
        source = str(path.absolute()) if isinstance(path, Path) else path.open()
        with av.open(
            source, "r", container_options=_OPEN_OPTIONS, metadata_errors="ignore"
        ) as container:
            if not (streams := _video_streams(container)):
                raise UnreadableError("it has no video stream")
            if streams[0].codec_context is None:
                raise UnreadableError("its video codec is unknown")
            require_within_limits(streams[0].height, streams[0].width)
            yield container, streams[0]
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise UnreadableError(error.strerror) from error
        raise DamagedError(str(error.strerror)) from error


@contextmanager
def _decoding(path: Readable) -> Iterator[Iterator[av.VideoFrame]]:
    with (
        _opened(path) as (container, stream),
        room_for(_IMAGES_A_DECODER * stream.height * stream.width),
    ):
        yield _frames(container, stream)


def _video_streams(container: InputContainer) -> list[VideoStream]:
    cover = av.stream.Disposition.attached_pic
    return [stream for stream in container.streams.video if cover not in stream.disposition]


def _frames(container: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame]:
    transparent = {name.lower(): value for name, value in stream.metadata.items()}.get("alpha_mode")
    if transparent != "1" or stream.codec_context.name not in _ALPHA_DECODERS:
        return container.decode(stream)
    decoder: Any = av.CodecContext.create(_ALPHA_DECODERS[stream.codec_context.name], "r")
    return (frame for packet in container.demux(stream) for frame in decoder.decode(packet))


def _count_frames(
    container: InputContainer, stream: VideoStream, *, complete: bool
) -> tuple[int, float]:
    """The number of frames and their average rate. Refuses a file that is cut short."""
    count = stored = 0
    escaped = stream.codec_context.name in _CODECS_WITHOUT_ZERO_RUNS
    start, end, end_of_any = float("inf"), float("-inf"), 0.0
    for packet in container.demux():
        if not packet.size:
            continue
        ticks = packet.pts if packet.pts is not None else packet.dts or 0
        begins = float(ticks * packet.time_base)
        ends = begins + float((packet.duration or 0) * packet.time_base)
        end_of_any = max(end_of_any, ends)
        if packet.stream.index != stream.index:
            continue
        if packet.is_corrupt or (escaped and _BLANK_SECTOR in bytes(packet).rstrip(b"\0")):
            raise DamagedError(f"frame {stored:,} is incomplete")
        stored += 1
        if not packet.is_discard:  # trimmed by an edit list
            count, start, end = count + 1, min(start, begins), max(end, ends)
    if not count:
        raise UnreadableError("it has no frames")
    promised = (container.duration or 0) / av.time_base
    if (
        not complete
        and stored != stream.frames
        and end_of_any < promised - _MISSING_SECONDS_ALLOWED
    ):
        raise DamagedError(f"it ends at {end_of_any:.1f} of {promised:.1f} seconds")
    # Timestamps are rounded, so the declared rate is the exact one wherever they bear it out.
    declared = float(stream.average_rate or 0)
    if declared and abs((end - start) * declared - count) < 0.5:
        return count, declared
    return count, count / (end - start) if end > start else declared or 1.0


def _require_indexed_frames(stream: VideoStream, file_bytes: int) -> None:
    if any(entry.pos + entry.size > file_bytes for entry in stream.index_entries):
        raise DamagedError("its index lists frames past the end of the file")


def _require_convertible(frame: av.VideoFrame) -> None:
    require_within_limits(frame.height, frame.width)
    if name := _UNCONVERTIBLE_COLOUR_SPACES.get(frame.colorspace):
        raise UnreadableError(f"its colour space is {name}: encode it as BT.709")


def _pixels(frame: av.VideoFrame) -> NDArray[np.uint8]:
    _require_convertible(frame)
    space = "ITU601" if frame.colorspace == _RESERVED_COLOUR_SPACE else None
    alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    pixels = frame.to_ndarray(format="rgba" if alpha else "rgb24", src_colorspace=space)
    return np.asarray(pixels, np.uint8)


def _display_matrix(frame: av.VideoFrame) -> NDArray[np.int32]:
    """How a player turns or mirrors the frame: (x, y) is shown at (x, y) @ matrix."""
    # `frame.side_data` would make a reference cycle, and the frame would outlive its use.
    entry = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if entry is None:
        return np.eye(2, dtype=np.int32)
    return np.frombuffer(bytes(entry), np.int32).reshape(3, 3)[:2, :2]


def _is_sideways(matrix: NDArray[np.int32]) -> bool:
    return bool(abs(matrix[0, 1]) > abs(matrix[0, 0]))


def _upright(picture: NDArray[np.uint8], matrix: NDArray[np.int32]) -> NDArray[np.uint8]:
    if _is_sideways(matrix):
        picture, matrix = picture.swapaxes(0, 1), matrix[::-1]
    return picture[:: -1 if matrix[1, 1] < 0 else 1, :: -1 if matrix[0, 0] < 0 else 1]
