import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tensorkiln import KilnError, MingImageEncoder
from tests.vision.helpers import EXPECTED, MODEL


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_ranks_equal_one(tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tests.vision.rank"]
    ranks = [
        subprocess.Popen(
            [*command, rank, str(port), device, tmp_path], cwd=Path(__file__).parents[2]
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in "01":
        results = torch.load(tmp_path / f"{rank}.pt", map_location="cpu")
        assert len(results) == 5
        for case, result in results.items():
            for kind, name in (("image", "large.png"), ("video", "clip.mkv")):
                error = (result[f"{kind}_embeds"] - EXPECTED[f"{name}/embeds"]).abs().max()
                assert (error < 1e-5) != (case == "wrong on one rank"), case


def test_ranks_need_a_place_to_meet(monkeypatch):
    monkeypatch.delenv("MASTER_PORT", raising=False)
    with pytest.raises(KilnError, match="nccl_port"):
        MingImageEncoder(MODEL, "cpu", tp_size=2)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(KilnError, match="in use"):
        MingImageEncoder(MODEL, "cpu", tp_size=2, nccl_port=taken.getsockname()[1])
    assert not torch.distributed.is_initialized()
