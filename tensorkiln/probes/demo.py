"""Small synthetic snapshots in each recorder's format. No model made these numbers."""

import itertools
from pathlib import Path

import numpy as np
import torch

from tensorkiln.probes.snapshots.grid import regular_grid

_LABEL = "These snapshots are synthetic: random walks, not the hidden states of any model.\n"
_WAN_LAYERS, _HY_LAYERS = (7, 14, 22, 29), (13, 26, 40, 53)
_CHUNKS, _STEPS, _TOKENS = 4, 4, 231


def write_demo_snapshots(folder: Path, prompts: int = 3, width: int = 8) -> dict[str, Path]:
    """Write every family's snapshots, and return their roots by the name of the setting."""
    roots = {f"{name}_root": folder / name for name in ("self", "causal", "hy")}
    for prompt_id in range(prompts):
        write_self_forcing(roots["self_root"], prompt_id, width)
        write_causal_forcing(roots["causal_root"], prompt_id, width)
        write_hy_worldplay(roots["hy_root"], prompt_id, width)
    for root in roots.values():
        (root / "SYNTHETIC.txt").write_text(_LABEL)
    return roots


def write_self_forcing(root: Path, prompt_id: int, width: int) -> Path:
    records: dict[str, dict[str, torch.Tensor]] = {}
    for (layer, chunk, step), record in _walk(_WAN_LAYERS, width, seed=3 * prompt_id).items():
        records.setdefault(f"block_{layer}_hidden", {})[f"{chunk}:{step}"] = record.bfloat16()
    path = _made(root / f"runs/prompt_{prompt_id:02d}.pt")
    torch.save({"run_index": prompt_id, "records": records, **_described(prompt_id)}, path)
    return path


def write_causal_forcing(root: Path, prompt_id: int, width: int) -> Path:
    walk = _walk(_WAN_LAYERS, width, seed=3 * prompt_id + 1)
    features = {":".join(map(str, place)): record.half() for place, record in walk.items()}
    path = _made(root / f"runs/prompt_{prompt_id:04d}/feature_snapshots.pt")
    torch.save({"prompt_id": prompt_id, "features": features, **_described(prompt_id)}, path)
    return path


def write_hy_worldplay(root: Path, prompt_id: int, width: int) -> Path:
    walk = _walk(_HY_LAYERS, width, seed=3 * prompt_id + 2)
    layers, chunks, steps = zip(*walk, strict=True)
    path = _made(
        root / f"shard_gpu0/runs/prompt_{prompt_id:03d}/forward/final_hidden_snapshots.npz"
    )
    np.savez(
        path,
        features=torch.stack(list(walk.values())).half().numpy(),
        stages=[f"block_{layer}" for layer in layers],
        chunks=chunks,
        steps=steps,
        timesteps=np.linspace(1000, 700, _STEPS),
        coords=regular_grid((3, 30, 52), max_tokens=240),
    )
    return path


def _walk(layers: tuple[int, ...], width: int, seed: int) -> dict[tuple[int, ...], torch.Tensor]:
    """Records that drift from step to step and grow with depth, so that the plots have a shape."""
    generator = torch.Generator().manual_seed(seed)
    records: dict[tuple[int, ...], torch.Tensor] = {}
    for depth, layer in enumerate(layers, start=1):
        state = torch.randn(_TOKENS, width, generator=generator)
        for chunk, step in itertools.product(range(_CHUNKS), range(_STEPS)):
            noise = torch.randn(_TOKENS, width, generator=generator)
            state = 0.95 * state + noise * depth / (4 + 2 * step)
            records[layer, chunk, step] = state * depth
    return records


def _described(prompt_id: int) -> dict[str, object]:
    return {"prompt": f"synthetic prompt {prompt_id}", "seed": prompt_id}


def _made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
