import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

FIXTURE = Path(__file__).parents[1] / "fixtures" / "probes"
FAMILIES = ["self_forcing", "causal_forcing", "hy_worldplay"]
NAMES = [f"{family}/prompt_000{prompt}" for family in FAMILIES for prompt in (0, 1)]
SELF = Path("self/runs/prompt_01.pt")
CAUSAL = Path("causal/runs/prompt_0001/feature_snapshots.pt")
HY = Path("hy/shard_gpu1/runs/prompt_001/forward/final_hidden_snapshots.npz")
OUT = Path("out")
FLAGS = {
    "self_root": "self",
    "causal_root": "causal",
    "hy_root": "hy",
    "output_root": "out",
    "chunks": 2,
    "max_prompts": 2,
}


def arguments(**changes):
    flags = (FLAGS | changes).items()
    return ["probe", *(f"--{key}={value}" for key, value in flags if value is not None)]


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """Works in a folder that has a copy of the fixture's snapshots."""
    for name in ("self", "causal", "hy"):
        shutil.copytree(FIXTURE / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def probe(cli, snapshots, monkeypatch):
    """Runs the command without the report, whose plots would take most of each test's time."""
    monkeypatch.setattr("tensorkiln.probes.update.report", lambda plan: False)
    return lambda *extra, status=0, **changes: cli(
        *arguments(**changes), "--json", *extra, status=status
    )


def load(path):
    return torch.load(path, weights_only=False)


def expected(name):
    return load(FIXTURE / "expected" / f"{name}.pt")


def manifest(root=OUT):
    return json.loads((root / "manifest.json").read_text())


def edit(path, change, **options):
    """Apply `change` to a snapshot's dictionary, and save it again."""
    if path.suffix == ".npz":
        arrays = dict(np.load(path))
        change(arrays)
        np.savez(path, **arrays)
    else:
        saved = load(path)
        change(saved)
        torch.save(saved, path, **options)


def set_a_value(value):
    edit(CAUSAL, lambda saved: saved["features"]["14:1:2"][5, 1:].fill_(value))


def the_value(item):
    return item["features"]["middle"][1, 2, 5, 1].item()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def files(root=OUT):
    """What would show any write to a file under `root`."""
    paths = (path for path in root.rglob("*") if path.is_file() and path.name != "lock")
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def assert_same_item(found, wanted):
    assert found.keys() == wanted.keys()
    assert list(found["features"]) == list(wanted["features"])
    torch.testing.assert_close(found["features"], wanted["features"], rtol=0, atol=0)
    assert all(features.is_contiguous() for features in found["features"].values())
    for key in wanted.keys() - {"features"}:
        assert type(found[key]) is type(wanted[key])
        np.testing.assert_array_equal(found[key], wanted[key], strict=True)


def assert_expected_dataset(root=OUT):
    for name in NAMES:
        assert_same_item(load(root / f"{name}.pt"), expected(name))
