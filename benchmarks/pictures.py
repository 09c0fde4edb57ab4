"""`embed-latents` and `embed-media` beside the plain loops that they replace.

    python -m benchmarks.pictures latents    # a random VAE of FLUX's shape
    python -m benchmarks.pictures features   # DINOv2-small
    python -m benchmarks.pictures memory     # a tiny VAE, on some pictures and on ten times as many

A plain loop has a `DataLoader` with workers and batches of one size, and stores nothing.
tensorkiln is timed by `encode_seconds`, so its check and its writing count. Loading counts for
neither. The contenders take turns, and each one's median counts.
"""

import argparse
import os
import statistics
import tarfile
import tempfile
import time
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.machine import describe, matmul_rates, usual_dtype
from benchmarks.media import EMBED, peak_gigabytes
from tensorkiln import Cache
from tensorkiln.compute.agreement import token_error
from tensorkiln.media.buckets import Buckets
from tensorkiln.store.update import update
from tensorkiln.vision.latents.pipeline import LATENTS
from tensorkiln.vision.latents.settings import LatentSettings
from tensorkiln.vision.pipeline import MEDIA
from tensorkiln.vision.settings import MediaSettings

SIZES = [(1600, 1200), (1200, 1600), (1920, 1080), (1280, 1280)]
FLUX_VAE = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
    "latent_channels": 16,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
DINOV2 = "facebook/dinov2-small"
DINOV2_SHAPE = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14}
# Pictures, and the plain loop's batch size.
DEFAULTS = {
    ("latents", "cpu"): (32, 2),
    ("latents", "cuda"): (400, 4),
    ("features", "cpu"): (256, 16),
    ("features", "cuda"): (4000, 64),
    ("memory", "cpu"): (2000, None),
}


def write_photos(folder, count, sizes=SIZES):
    folder.mkdir()
    for seed, size in enumerate(islice(cycle(sizes), count)):
        shape = size[1] // 16, size[0] // 16, 3
        coarse = Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, np.uint8))
        coarse.resize(size, Image.Resampling.BILINEAR).save(folder / f"{seed:06}.jpg", quality=90)
    return sorted(folder.iterdir())


class Latents:
    pipeline = LATENTS

    def __init__(self, folder, options):
        from diffusers import AutoencoderKL

        torch.manual_seed(0)
        self.model = AutoencoderKL(**FLUX_VAE).eval()
        self.model.save_pretrained(folder / "model")
        side = options.resolution or (256 if options.device == "cpu" else 1024)
        self.buckets = Buckets("musubi", side**2, 16)
        self.settings = lambda **rest: LatentSettings(
            model=str(folder / "model"), resolution=[side], **rest
        )

    def size_of(self, path):
        return self.buckets.fit(Image.open(path).size).bucket

    def load(self, path):
        image = ImageOps.fit(Image.open(path), self.size_of(path), Image.Resampling.LANCZOS)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1

    def forward(self, pixels):
        mean, config = self.model.encode(pixels).latent_dist.mean, self.model.config
        return (mean - config.shift_factor) * config.scaling_factor


class Features:
    pipeline = MEDIA

    def __init__(self, folder, options):
        import transformers

        name = DINOV2
        if options.random:
            name, config = str(folder / "model"), transformers.Dinov2Config(**DINOV2_SHAPE)
            transformers.Dinov2Model(config).save_pretrained(name)
            transformers.BitImageProcessorPil(size={"shortest_edge": 256}).save_pretrained(name)
        self.model = transformers.AutoModel.from_pretrained(name)
        self.processor = transformers.AutoImageProcessor.from_pretrained(name)
        self.settings = lambda **rest: MediaSettings(model=name, **rest)

    def size_of(self, path):
        return None

    def load(self, path):
        return self.processor(Image.open(path), return_tensors="pt").pixel_values[0]

    def forward(self, pixels):
        return self.model(pixels).last_hidden_state


@torch.inference_mode()
def plain_loop(work, files, batch_size, device):
    groups = defaultdict(list)
    for path in files:
        groups[work.size_of(path)].append(path)
    batches = [
        group[at : at + batch_size]
        for group in groups.values()
        for at in range(0, len(group), batch_size)
    ]
    loader = DataLoader(
        batches,
        batch_size=None,
        collate_fn=lambda paths: torch.stack(list(map(work.load, paths))),
        num_workers=min(8, os.cpu_count()),
        pin_memory=device == "cuda",
    )
    started, first = time.perf_counter(), None
    for pixels in loader:
        result = work.forward(pixels.to(device, work.model.dtype)).cpu()
        first = result[0] if first is None else first
    return len(files) / (time.perf_counter() - started), first


def flop_of(work, path, device):
    """Of convolutions and linear layers as they are defined, and of attention on a GPU."""
    with FlopCounterMode(display=False) as counter:
        work.forward(work.load(path)[None].to(device, work.model.dtype))
    return counter.get_total_flops()


def measure_speed(options, folder, count, batch_size):
    device, files = options.device, write_photos(folder / "photos", count)
    work = {"latents": Latents, "features": Features}[options.work](folder, options)
    dtype = usual_dtype(device)
    torch.nn.Module.to(work.model.requires_grad_(False), device, getattr(torch, dtype))
    flop = statistics.mean(flop_of(work, path, device) for path in files[: len(SIZES)])
    rates, peak = defaultdict(list), max(matmul_rates(device, dtype).values())
    for _ in range(options.rounds):
        rate, first = plain_loop(work, files, batch_size, device)
        rates["plain loop"].append(rate)
        with tempfile.TemporaryDirectory(dir=folder) as out:
            chosen = {"media": [files[0].parent], "device": device, "compute_dtype": dtype}
            result = update(work.pipeline, work.settings(out=out, **chosen))
            rates["tensorkiln"].append(count / result["encode_seconds"])
            error = token_error(Cache(out).get(files[0].name), first)
        peak = max(peak, *matmul_rates(device, dtype).values())
    print(f"{describe(device)}; matrix-product peak {peak / 1e9:,.0f} GFLOP/s")
    print(f"{count:,} JPEGs in {dtype}, {flop / 1e9:,.1f} GFLOP each")
    for name, rounds in rates.items():
        rate = statistics.median(rounds)
        print(
            f"{name:12}{rate:9,.2f} pictures/s{rate / statistics.median(rates['plain loop']):7.2f}x"
            f"{rate * flop / peak:6.0%} of peak   rounds: {', '.join(f'{r:,.2f}' for r in rounds)}"
        )
    if options.work == "features":  # the latents' loop scales its pictures with another filter
        print(f"largest error of a token against the plain loop: {error:.2%}")


def measure_memory(folder, count):
    from tests.latents.vaes import save_pipeline

    model = save_pipeline(folder / "model", "flux")
    for many in (count, 10 * count):
        files = write_photos(folder / f"{many}", many, [(160, 128), (128, 160)])
        (folder / f"{many}-tars").mkdir()
        for start in range(0, many, 1000):
            with tarfile.open(folder / f"{many}-tars" / f"{start}.tar", "w") as tar:
                for path in files[start : start + 1000]:
                    tar.add(path, path.name)
        for media in (f"{many}", f"{many}-tars"):
            flags = "--model", model, "--media", folder / media, "--out", folder / f"{media}-out"
            peak = peak_gigabytes(EMBED, "embed-latents", *flags, "--resolution=64", "--device=cpu")
            print(f"{media:12}{peak * 1000:,.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["latents", "features", "memory"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--folder", type=Path, help="for temporary files")
    parser.add_argument("--pictures", type=int)
    parser.add_argument("--resolution", type=int, help="default: 256 on a CPU, 1024 on a GPU")
    parser.add_argument("--batch-size", type=int, help="of the plain loop")
    parser.add_argument("--random", action="store_true", help="DINOv2's shape, with no download")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    count, batch_size = DEFAULTS[
        options.work, "cpu" if options.work == "memory" else options.device
    ]
    count = options.pictures or count
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        if options.work == "memory":
            measure_memory(Path(folder), count)
        else:
            measure_speed(options, Path(folder), count, options.batch_size or batch_size)


if __name__ == "__main__":
    main()
