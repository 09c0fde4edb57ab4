"""`embed-media` beside a plain loop, with random weights of the released tower's shape.

    python -m benchmarks.media [--device cuda] [--folder DIR]
    python -m benchmarks.media --memory [NAME ...] [--max-pixels N] [--folder DIR]

The plain loop decodes an image, then runs transformers' processor and tower on it, deepstack
mergers included, and stores nothing. The contenders take turns, and each one's median counts.
`--memory` instead gives the whole command's peak on very large pictures, with a tiny tower (Linux).
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from transformers import Qwen2VLImageProcessorPil, Qwen3VLVisionConfig, Qwen3VLVisionModel

from benchmarks.machine import describe, matmul_rates, usual_dtype
from tensorkiln import Cache
from tensorkiln.compute.agreement import token_error
from tensorkiln.store.format.folder import Folder
from tensorkiln.store.update import update
from tensorkiln.store.write.plan import receipts, required_plan
from tensorkiln.vision.ming.architecture import Architecture
from tensorkiln.vision.ming.checkpoint import SINGLE_FILE
from tensorkiln.vision.ming.demo import draw_polygon, write_random_checkpoint
from tensorkiln.vision.pipeline import MEDIA
from tensorkiln.vision.settings import MediaSettings

SIZES = {
    "cpu": [(224, 224), (320, 256), (128, 128), (384, 288), (256, 192), (448, 448), (192, 288)],
    "cuda": [(256, 256), (640, 480), (512, 512), (1024, 768), (384, 288), (768, 1024), (448, 448)],
}
LARGE_SIDE = 12_000
# A mode, and Pillow's options. The orientation is that of a phone held upright.
LARGE = {
    "rgb.png": ("RGB", {}),
    "rgba.png": ("RGBA", {}),
    "palette.png": ("P", {"transparency": 0}),
    "16-bit.png": ("I;16", {}),
    "turned-rgba.png": ("RGBA", {"orientation": 6}),
    "turned.jpg": ("RGB", {"orientation": 6}),
    "progressive.jpg": ("RGB", {"progressive": True}),
    "progressive-444.jpg": ("RGB", {"progressive": True, "subsampling": 0}),
    "palette.gif": ("P", {}),
    "turned.tif": ("RGB", {"orientation": 6}),
    "lossless.webp": ("RGB", {"lossless": True, "method": 0}),
    "lossy.avif": ("RGB", {"speed": 10}),
}
PRINT_PEAK = "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
EMBED = "import sys; from tensorkiln.cli.main import main; assert not main(sys.argv[1:])"
SHEET = (
    "import sys, pathlib; from tensorkiln.media.contact_sheet import contact_sheet, thumbnail; "
    "contact_sheet([(path, thumbnail(pathlib.Path(path))) for path in sys.argv[1:]])"
)


def make_inputs(folder, shape, device, count):
    model, media = folder / f"model-{shape.depth}", folder / f"{device}-{count}"
    if not model.exists():
        write_random_checkpoint(model, shape)
    media.mkdir(exist_ok=True)
    for index, size in enumerate(islice(cycle(SIZES[device]), count)):
        draw_polygon(*size, 3 + index % 9, index / 7).save(media / f"{index:05}.jpg")
    return model, media


class PlainLoop:
    def __init__(self, model, shape, device, dtype):
        settings = shape.model_dump(exclude={"llm_hidden_size", "mlp_depth"})
        deepstack = [index for index in (8, 16, 24) if index < shape.depth]
        config = Qwen3VLVisionConfig(**settings, deepstack_visual_indexes=deepstack)
        width = shape.llm_hidden_size
        with torch.device(device):
            layers = nn.Linear(shape.out_hidden_size, width), nn.GELU(), nn.Linear(width, width)
            parts = {"vision": Qwen3VLVisionModel(config), "linear_proj": nn.Sequential(*layers)}
        self.model = nn.ModuleDict(parts).eval()
        missing, unknown = self.model.load_state_dict(load_file(model / SINGLE_FILE), strict=False)
        assert not unknown
        assert all("deepstack" in name for name in missing)
        for parameter in self.model.parameters():  # the rotary frequencies stay float32
            parameter.data = parameter.data.to(dtype)
        self.device = device
        self.processor = Qwen2VLImageProcessorPil(
            patch_size=16, min_pixels=4096, max_pixels=1_310_720, image_mean=0.5, image_std=0.5
        )

    @torch.inference_mode()
    def embed(self, path):
        inputs = self.processor(Image.open(path), return_tensors="pt").to(self.device)
        merged = self.model.vision(inputs.pixel_values, inputs.image_grid_thw).pooler_output
        return nn.functional.normalize(self.model.linear_proj(merged), dim=-1).cpu()

    def run(self, files):
        started = time.perf_counter()
        embeds = {path.name: self.embed(path) for path in files}
        seconds = time.perf_counter() - started
        return sum(map(len, embeds.values())) / seconds, embeds


def needed_flop(shape, lengths):
    """Of the matrix products that reach the embeds, for pictures of these many patches."""
    weights = {
        name: torch.Size(size).numel()
        for name, size in shape.tensor_shapes().items()
        if len(size) > 1 and "pos_embed" not in name
    }
    merged = sum(count for name, count in weights.items() if "merger" in name or "linear_p" in name)
    a_patch = sum(weights.values()) - merged + merged / shape.spatial_merge_size**2
    attention = 2 * shape.depth * shape.hidden_size
    return sum(2 * length * (a_patch + attention * length) for length in lengths)


def measure(options, folder):
    device, shape = options.device, Architecture(depth=options.depth)
    model, media = make_inputs(folder, shape, device, options.images)
    files = sorted(media.iterdir())
    rates = {"tensorkiln": [], "  encoding only": [], "plain float32": [], "plain bfloat16": []}
    dtype = options.compute_dtype or usual_dtype(device)
    peak = max(matmul_rates(device, dtype).values())

    loop = PlainLoop(model, shape, device, torch.float32)
    loop.embed(files[2 % len(files)])
    for _ in range(options.rounds):
        rate, reference = loop.run(files)
        rates["plain float32"].append(rate)
        with tempfile.TemporaryDirectory(dir=folder) as out:
            chosen = {"media": [media], "device": device, "compute_dtype": dtype}
            result = update(MEDIA, MediaSettings(model=str(model), out=out, **chosen))
            rates["tensorkiln"].append(result["tokens"] / result["encode_seconds"])
            # Less the check and the write. The first shard is always checked; later ones seldom.
            cache_folder = Folder(Path(out))
            done = receipts(cache_folder, required_plan(cache_folder))
            rates["  encoding only"].append(result["tokens"] / sum(one.seconds for one in done))
            cache = Cache(out)
            error = max(token_error(cache.get(id), embeds) for id, embeds in reference.items())
        peak = max(peak, *matmul_rates(device, dtype).values())
    if options.bfloat16_images:
        loop = PlainLoop(model, shape, device, torch.bfloat16)
        if device == "cuda":
            loop.embed(files[0])
        rates["plain bfloat16"].append(loop.run(files[: options.bfloat16_images])[0])

    lengths = [len(embeds) * shape.spatial_merge_size**2 for embeds in reference.values()]
    flop_a_token = needed_flop(shape, lengths) / result["tokens"]
    print(f"{describe(device)}; matrix-product peak in {dtype} {peak / 1e9:,.0f} GFLOP/s")
    print(f"{len(files)} images, {sum(lengths):,} patches, {shape.depth} layers")
    for name, rounds in rates.items():
        if rounds:
            rate = statistics.median(rounds)
            print(
                f"{name:15}{rate:10,.1f} tokens/s"
                f"{rate / statistics.median(rates['plain float32']):7.2f}x"
                f"{rate * flop_a_token / peak:6.0%} of peak   rounds: "
                + ", ".join(f"{each:,.1f}" for each in rounds)
            )
    print(f"tensorkiln in {dtype}: largest token error against plain float32 {error:.2%}")


def write_large(path):
    mode, options = LARGE[path.name]
    tags = Image.Exif()
    tags[0x0112] = options.get("orientation", 1)
    values = np.random.default_rng(0).integers(0, 256, (300, 300, 4), np.uint8)
    image = Image.fromarray(values).resize((1500, 1500), Image.Resampling.BICUBIC)
    if mode == "I;16":
        image = Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 257)
    else:
        image = image if mode == "RGBA" else image.convert("RGB").convert(mode)
    image = image.resize((LARGE_SIDE, LARGE_SIDE), Image.Resampling.NEAREST)
    image.save(path, compress_level=1, exif=tags, **options)


def peak_gigabytes(script, *arguments):
    command = [sys.executable, "-c", script + PRINT_PEAK, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return int(done.stdout.split()[-1]) * 1024 / 1e9


def measure_memory(options, folder):
    def embed(*paths):
        with tempfile.TemporaryDirectory(dir=folder) as out:
            flags = ["--model", folder / "tiny", "--media", *paths, "--out", out, "--device", "cpu"]
            flags += ["--max-pixels", options.max_pixels, "--video-max-pixels", options.max_pixels]
            return peak_gigabytes(EMBED, "embed-media", *flags)

    write_random_checkpoint(folder / "tiny")
    draw_polygon(64, 64, 3).save(folder / "small.png")
    print(f"{describe('cpu')}; {LARGE_SIDE:,} x {LARGE_SIDE:,} pixels")
    print(f"{'a 64 x 64 picture':24}{embed(folder / 'small.png'):.2f} GB")
    paths = [folder / name for name in options.memory or LARGE]
    for path in paths:
        if not path.exists():
            write_large(path)
        print(f"{path.name:24}{embed(path):.2f} GB", flush=True)
    if pngs := [path for path in paths if path.suffix == ".png"]:
        print(f"{'the PNGs in one run':24}{embed(*pngs):.2f} GB")
        print(f"{'their contact sheet':24}{peak_gigabytes(SHEET, *pngs):.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SIZES), default="cpu")
    parser.add_argument("--compute-dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--folder", type=Path, help="keeps the 1.9 GB of weights for the next run")
    parser.add_argument("--depth", type=int, default=Architecture().depth)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--images", type=int, help="default: 7 on a CPU, 2,000 on a GPU")
    parser.add_argument("--bfloat16-images", type=int, help="default: 1 on a CPU, else all")
    parser.add_argument("--memory", nargs="*", choices=list(LARGE), help="default: all of them")
    parser.add_argument("--max-pixels", type=int, default=1_310_720, help="for --memory")
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    options.images = options.images or (7 if on_cpu else 2000)
    if options.bfloat16_images is None:
        options.bfloat16_images = 1 if on_cpu else options.images
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        (measure if options.memory is None else measure_memory)(options, folder)


if __name__ == "__main__":
    main()
