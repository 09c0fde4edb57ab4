"""What every benchmark states about the machine, and the machine's matrix-product peak."""

import os
import platform
import re
import time
from pathlib import Path

import numpy as np
import torch


def describe(device="cpu"):
    if device != "cpu":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = found[1] if found else platform.processor()
    return f"{name}, {os.cpu_count()} cores, torch {torch.__version__}"


def usual_dtype(device):
    return "float32" if device == "cpu" else "bfloat16"


def matmul_rates(device, dtype):
    """The best FLOP/s of each matrix-product library on large square matrices."""
    size = 2048 if device == "cpu" else 8192
    left, right = torch.randn(2, size, size, device=device, dtype=getattr(torch, dtype))
    products = {"torch": lambda: (left @ right)[0, 0].item()}
    if device == "cpu" and dtype == "float32":
        products["numpy"] = lambda: np.matmul(left.numpy(), right.numpy())
        if torch.backends.mkldnn.is_available():
            opaque = left.to_mkldnn(), right.to_mkldnn()
            products["oneDNN"] = lambda: torch.nn.functional.linear(*opaque)
    rates = {}
    for name, product in products.items():
        seconds = []
        for _ in range(8):
            started = time.perf_counter()
            product()
            seconds.append(time.perf_counter() - started)
        rates[name] = 2 * size**3 / min(seconds)
    return rates
