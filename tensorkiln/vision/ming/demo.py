"""Drawn images, a drawn clip, and a tiny checkpoint of random weights. None of it needs torch."""

import json
import math
from collections.abc import Iterable
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw
from safetensors.numpy import save

from tensorkiln.vision.ming.architecture import CONFIG, Architecture
from tensorkiln.vision.ming.checkpoint import SINGLE_FILE
from tensorkiln.vision.ming.processor_config import PREPROCESSOR_CONFIG

TINY = Architecture(
    depth=2,
    hidden_size=64,
    intermediate_size=128,
    num_heads=4,
    num_position_embeddings=64,
    out_hidden_size=64,
    llm_hidden_size=64,
)
_LABEL = "Random weights in Ming-Omni's layout, for trying the pipeline. The embeds mean nothing."
_IMAGES = {
    "shapes/triangle.png": (256, 256, 3),
    "shapes/square.jpg": (320, 240, 4),
    "shapes/pentagon.webp": (240, 320, 5),
    "shapes/hexagon.png": (384, 192, 6),
    "octagon.jpg": (160, 160, 8),
}


def write_demo(folder: Path) -> None:
    """Write `media/` and `models/random-ming/` below `folder`."""
    for name, (width, height, corners) in _IMAGES.items():
        path = folder / "media" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draw_polygon(width, height, corners).save(path)
    frames = (draw_polygon(256, 192, 3, degrees=5 * index) for index in range(24))
    _write_clip(folder / "media" / "spinning.mp4", frames)
    write_random_checkpoint(folder / "models" / "random-ming")


def draw_polygon(width: int, height: int, corners: int, degrees: float = 0) -> Image.Image:
    sky = Image.linear_gradient("L").resize((width, height))
    image = Image.merge("RGB", (sky, sky.point(lambda _: 30 * corners % 256), sky.rotate(180)))
    circle = (width / 2, height / 2, 0.4 * min(width, height))
    ImageDraw.Draw(image).regular_polygon(circle, corners, degrees, "white", "black", width=3)
    return image


def write_random_checkpoint(folder: Path, architecture: Architecture = TINY, seed: int = 0) -> None:
    random = np.random.default_rng(seed)
    weights = {}
    for name, shape in architecture.tensor_shapes().items():
        values = random.standard_normal(shape, np.float32)
        if len(shape) > 1:
            weights[name] = values / math.sqrt(math.prod(shape[1:]))
        else:
            weights[name] = values / 10 + name.endswith(".weight")  # a norm's scale is about 1
    config = {
        "note": _LABEL,
        "vision_config": architecture.model_dump(exclude={"llm_hidden_size", "mlp_depth"}),
        "llm_config": {"hidden_size": architecture.llm_hidden_size},
        "mlp_depth": architecture.mlp_depth,
    }
    preprocessing = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SINGLE_FILE).write_bytes(save(weights))
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    (folder / PREPROCESSOR_CONFIG).write_text(json.dumps(preprocessing, indent=2) + "\n")
    (folder / "README.md").write_text(_LABEL + "\n")


def _write_clip(path: Path, frames: Iterable[Image.Image]) -> None:
    with av.open(str(path.absolute()), "w") as container:
        stream = container.add_stream("mpeg4", rate=12)
        for index, frame in enumerate(frames):
            if index == 0:
                stream.width, stream.height = frame.size
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), "rgb24")))
        container.mux(stream.encode())
