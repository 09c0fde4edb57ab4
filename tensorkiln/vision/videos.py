"""Video files as a few upright 8-bit RGB frames. One source frame is in memory at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.video.stream import VideoStream
from numpy.typing import NDArray
from PIL import Image

from tensorkiln.vision.images import require_whole_gif, to_rgb
from tensorkiln.vision.preprocessing import UnreadableError, require_within_limits

# Without this list, a playlist named clip.mp4 would make FFmpeg open other files and URLs.
_OPEN_OPTIONS = {"format_whitelist": "mov,matroska,avi,gif", "protocol_whitelist": "file"}
_MISSING_SECONDS_ALLOWED = 0.5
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


def probe_video(path: Path) -> Clip:
    """Counts packets, as headers often lack a frame count. Only the first frame is decoded."""
    with _opened(path) as (container, stream):
        frame_count, frame_rate = _count_frames(container, stream)
        if container.format.name == "gif":
            require_whole_gif(path)
    height, width, _ = first_frame(path).shape
    return Clip(height, width, frame_count, frame_rate)


def first_frame(path: Path) -> NDArray[np.uint8]:
    with _opened(path) as (container, stream):
        for frame in _frames(container, stream):
            return _upright(_rgb(frame), _display_matrix(frame))
    raise UnreadableError("it has no frames")


def frame_indices(frame_count: int, taken: int) -> list[int]:
    return [int(index) for index in np.linspace(0, frame_count - 1, taken)]


def decode_video(
    path: Path, frame_count: int, taken: int, height: int, width: int, stop: Event | None = None
) -> NDArray[np.uint8]:
    """Evenly spaced frames, as [taken, height, width, 3]."""
    frames = np.empty((taken, height, width, 3), np.uint8)
    decoded = _fill(frames, path, frame_count, stop)
    # A packet need not give a frame: VP8 hides some, and a stream may start between key frames.
    if decoded != frame_count and (decoded == 0 or _fill(frames, path, decoded, stop) != decoded):
        raise UnreadableError("its frames cannot be decoded")
    return frames


def _fill(frames: NDArray[np.uint8], path: Path, frame_count: int, stop: Event | None) -> int:
    """Returns how many frames the file really has."""
    indices = np.array(frame_indices(frame_count, len(frames)))
    decoded = 0
    with _opened(path) as (container, stream):
        for frame in _frames(container, stream):
            if stop is not None and stop.is_set():
                raise InterruptedError
            if frame.is_corrupt:
                raise UnreadableError(f"frame {decoded:,} is damaged")
            if decoded == 0:
                matrix = _display_matrix(frame)
            if decoded in indices:
                frames[indices == decoded] = _resized(
                    _upright(_rgb(frame), matrix), *frames.shape[1:3]
                )
            decoded += 1
    return decoded


@contextmanager
def _opened(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    try:
        with av.open(
            str(path.absolute()), container_options=_OPEN_OPTIONS, metadata_errors="ignore"
        ) as container:
            cover = av.stream.Disposition.attached_pic
            streams = [each for each in container.streams.video if cover not in each.disposition]
            if not streams:
                raise UnreadableError("it has no video stream")
            if streams[0].codec_context is None:
                raise UnreadableError("its video codec is unknown")
            require_within_limits(streams[0].height, streams[0].width)
            yield container, streams[0]
    except av.FFmpegError as error:
        reason = error.strerror
        if not isinstance(error, OSError):
            reason = f"damaged, or not an MP4, MOV, MKV, WebM, AVI or GIF video ({reason})"
        raise UnreadableError(reason) from error


def _frames(container: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame]:
    transparent = {name.lower(): value for name, value in stream.metadata.items()}.get("alpha_mode")
    if transparent != "1" or stream.codec_context.name not in _ALPHA_DECODERS:
        return container.decode(stream)
    decoder: Any = av.CodecContext.create(_ALPHA_DECODERS[stream.codec_context.name], "r")
    return (frame for packet in container.demux(stream) for frame in decoder.decode(packet))


def _count_frames(container: InputContainer, stream: VideoStream) -> tuple[int, float]:
    """The number of frames and their average rate. Refuses a file that is cut short."""
    count = stored = 0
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
        if packet.is_corrupt:
            raise UnreadableError("it is cut short or damaged")
        stored += 1
        if not packet.is_discard:  # trimmed by an edit list
            count, start, end = count + 1, min(start, begins), max(end, ends)
    if not count:
        raise UnreadableError("it has no frames")
    promised = (container.duration or 0) / av.time_base
    if stored != stream.frames and end_of_any < promised - _MISSING_SECONDS_ALLOWED:
        raise UnreadableError(f"it is cut short, at {end_of_any:.1f} of {promised:.1f} seconds")
    # Timestamps are rounded, so the declared rate is the exact one wherever they bear it out.
    declared = float(stream.average_rate or 0)
    if declared and abs((end - start) * declared - count) < 0.5:
        return count, declared
    return count, count / (end - start) if end > start else declared or 1.0


def _rgb(frame: av.VideoFrame) -> NDArray[np.uint8]:
    require_within_limits(frame.height, frame.width)
    if name := _UNCONVERTIBLE_COLOUR_SPACES.get(frame.colorspace):
        raise UnreadableError(f"its colour space is {name}: encode it as BT.709")
    space = "ITU601" if frame.colorspace == _RESERVED_COLOUR_SPACE else None
    alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    pixels = frame.to_ndarray(format="rgba" if alpha else "rgb24", src_colorspace=space)
    return np.array(to_rgb(Image.fromarray(pixels))) if alpha else np.asarray(pixels, np.uint8)


def _display_matrix(frame: av.VideoFrame) -> NDArray[np.int32]:
    """How a player turns or mirrors the frame: (x, y) is shown at (x, y) @ matrix."""
    # `frame.side_data` would make a reference cycle, and the frame would outlive its use.
    entry = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if entry is None:
        return np.eye(2, dtype=np.int32)
    return np.frombuffer(bytes(entry), np.int32).reshape(3, 3)[:2, :2]


def _upright(picture: NDArray[np.uint8], matrix: NDArray[np.int32]) -> NDArray[np.uint8]:
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        picture, matrix = picture.swapaxes(0, 1), matrix[::-1]
    return picture[:: -1 if matrix[1, 1] < 0 else 1, :: -1 if matrix[0, 0] < 0 else 1]


def _resized(picture: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    """Bicubic without antialiasing, as the model saw its clips. Pillow cannot do that."""
    import torch

    if picture.shape[:2] == (height, width):
        return picture
    planes = torch.from_numpy(np.ascontiguousarray(picture, np.float32)).permute(2, 0, 1)[None]
    planes = torch.nn.functional.interpolate(planes, (height, width), mode="bicubic")
    return planes[0].permute(1, 2, 0).round().clamp(0, 255).to(torch.uint8).numpy()
