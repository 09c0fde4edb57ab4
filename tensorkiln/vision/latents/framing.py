"""A file's bucket, crop and frames: planned from its header, and then read."""

import math
from collections.abc import Sequence
from functools import cache
from threading import Event

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tensorkiln.core.files.members import Readable
from tensorkiln.core.files.names import Kind
from tensorkiln.core.progress import log
from tensorkiln.media.buckets import Buckets, Size
from tensorkiln.media.errors import UnreadableError
from tensorkiln.media.fitting import fitted
from tensorkiln.media.formats.identify import kind_of
from tensorkiln.media.images import probe_image, viewed_image
from tensorkiln.media.pixels import on_white
from tensorkiln.media.videos import probe_video, read_frames
from tensorkiln.store.format.rows import MIRRORED, Row, Setup
from tensorkiln.store.pipeline import Measure
from tensorkiln.vision.latents.families import VaeFamily
from tensorkiln.vision.latents.info import Info
from tensorkiln.vision.latents.settings import area_of

_buckets = cache(Buckets)


def probe(setup: Setup, file: Readable, kind: Kind, rows: Sequence[Row]) -> list[Measure]:
    family = VaeFamily(**setup["family"])
    if kind_of(file, kind if family.time_stride else "image") == "image":
        height, width, unused = probe_image(file)
        facts: dict[str, object] = {"kind": "image", "unused": unused}
        size, steps = (width, height), 1
    elif family.time_stride:
        size, steps, facts = _probe_clip(file, setup, family.time_stride)
    else:
        raise UnreadableError(f"it is a video, and {family.vae_class} takes only images")

    measures = []
    for row in rows:
        resolution = row.key.removesuffix(MIRRORED).partition("@")[2] or setup["resolution"]
        fit = _buckets(area=area_of(resolution), **setup["buckets"]).fit(size)
        facts |= {"source_size": size, "scaled": fit.scaled, "crop": fit.crop, "bucket": fit.bucket}
        facts |= {"resolution": resolution, "mirrored": row.key.endswith(MIRRORED)}
        width, height = (side // family.stride for side in fit.bucket)
        sizes = {"height": height, "width": width} | ({"frames": steps} if family.time_axis else {})
        info = Info.model_validate(facts).model_dump_json(exclude_none=True)
        measures.append(Measure(steps * height * width, info, sizes))
    return measures


def _probe_clip(file: Readable, setup: Setup, stride: int) -> tuple[Size, int, dict[str, object]]:
    clip = probe_video(file)
    rate = min(setup["fps"] or clip.frame_rate, clip.frame_rate)
    available = math.ceil((clip.frame_count - 0.5) * rate / clip.frame_rate)
    steps = 1 + (min(available, setup["frames"]) - 1) // stride
    taken = 1 + (steps - 1) * stride
    unused = [clip.unused] if clip.unused else []
    if taken < available:
        unused.append(f"the last {available - taken:,} of {available:,} frames, which are dropped")
    if setup["fps"] and rate < 0.99 * setup["fps"]:
        unused.append(f"--fps, since it has only {rate:.4g} frames a second")
    facts: dict[str, object] = {
        "kind": "video",
        "frames": clip.frame_count,
        "source_fps": clip.frame_rate,
        "fps": rate,
        "frames_taken": taken,
        "frames_dropped": available - taken,
        "unused": "; ".join(unused) or None,
    }
    return (max(1, round(clip.width * clip.pixel_aspect)), clip.height), steps, facts


def read_pixels(file: Readable, rows: Sequence[Row], stop: Event | None) -> list[NDArray[np.uint8]]:
    """For each row, [frames, height, width, 3]."""
    infos = list(map(Info.of, rows))
    first = infos[0]
    pixels = {
        info.fit: np.empty((first.frames_taken or 1, *info.bucket[::-1], 3), np.uint8)
        for info in infos
    }

    def put(image: Image.Image, places: NDArray[np.bool_] | int) -> None:
        for fit, frames in pixels.items():
            frames[places] = fitted(image, fit)

    if first.kind == "image":
        with viewed_image(file, stop) as image:
            put(image, 0)
    else:
        numbers = np.array(first.frame_numbers())

        def take(number: int, frame: NDArray[np.uint8]) -> None:
            image = Image.fromarray(frame)
            put(on_white(image) if image.mode == "RGBA" else image, numbers == number)

        decoded = read_frames(file, set(numbers), take, stop, most=int(numbers[-1]) + 1)
        # A packet need not give a frame: VP8 hides some, and a stream may start between key frames.
        if not (found := int((numbers < decoded).sum())):
            raise UnreadableError("its frames cannot be decoded")
        if found < len(numbers):
            log.warning("%s has fewer frames than it lists, so its last is repeated.", file)
            for frames in pixels.values():
                frames[found:] = frames[found - 1]
    return [
        pixels[info.fit][:, :, ::-1].copy() if info.mirrored else pixels[info.fit] for info in infos
    ]
