"""One of two tensor-parallel ranks: `python -m tests.vision.rank RANK PORT DEVICE FOLDER`."""

import sys

import pytest
import torch
from torch import distributed

from tensorkiln import MingImageEncoder
from tensorkiln.core.errors import InputError
from tests.vision.helpers import EXPECTED, MODEL


def main(rank, port, device, folder):
    inputs = [
        EXPECTED[f"{name}/{part}"]
        for name in ("large.png", "clip.mkv")
        for part in ("pixel_values", "grid_thw")
    ]
    options = {"device": device, "dtype": "float32", "tp_rank": rank, "tp_size": 2}
    results = {}

    with MingImageEncoder(MODEL, **options, nccl_port=port) as encoder:
        assert distributed.get_backend() == {"cpu": "gloo", "cuda": "nccl"}[device]
        block = encoder.vision.blocks[0]
        assert block.attn.qkv.weight.to_local().shape == (96, 64)
        assert block.mlp.linear_fc2.weight.to_local().shape == (64, 56)
        results["own group"] = encoder(*inputs)
        with torch.inference_mode():
            results["inference mode"] = encoder(*inputs)

        with MingImageEncoder(MODEL, **options) as guest:
            results["existing group"] = guest(*inputs)
        assert distributed.is_initialized()
        with pytest.raises(InputError, match="size 2"):
            MingImageEncoder(MODEL, **options | {"tp_size": 4})
        with pytest.raises(InputError, match=f"is rank {rank}"):
            MingImageEncoder(MODEL, **options | {"tp_rank": 1 - rank})
        results["data parallel"] = MingImageEncoder(MODEL, device, "float32")(*inputs)

        block.attn.qkv.weight.to_local().mul_(1 + rank)
        results["wrong on one rank"] = encoder(*inputs)
    assert not distributed.is_initialized()
    encoder.close()
    torch.save(results, f"{folder}/{rank}.pt")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
