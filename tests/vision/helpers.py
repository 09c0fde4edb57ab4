import json
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image
from safetensors.torch import load_file, save_file

FIXTURE = Path(__file__).parents[1] / "fixtures" / "ming"
MODEL, MEDIA_FILES = FIXTURE / "model", FIXTURE / "media"
EXPECTED = load_file(FIXTURE / "expected.safetensors")
IMAGES = ("large.png", "small.png", "uneven.png")
CLIPS = ("clip.mkv", "clip_odd.mkv")


def edited_model(folder, edit):
    """The fixture's checkpoint after `edit(weights)`, in one shard."""
    folder.mkdir(exist_ok=True)
    weights = {}
    for shard in MODEL.glob("*.safetensors"):
        weights |= load_file(shard)
    edit(weights)
    save_file(weights, folder / "all.safetensors")
    index = {"weight_map": dict.fromkeys(weights, "all.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copy(MODEL / name, folder)
    return folder


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def picture(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def grey_frames(count, height=64, width=96):
    """Frame i has the level 8 i, which survives a lossy codec."""
    return [np.full((height, width, 3), 8 * index % 256, np.uint8) for index in range(count)]


def write_video(path, frames, codec="libx264", rate=10, milliseconds=None, setup=None, **options):
    formats = {"ffv1": "bgr0", "gif": "rgb8"}
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = formats.get(codec, "yuv420p")
        if milliseconds:
            stream.codec_context.time_base = Fraction(1, 1000)
        if setup:
            setup(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            if milliseconds:
                frame.pts, frame.time_base = milliseconds[index], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def cut(path, share=0.6):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * share)])
    return path
