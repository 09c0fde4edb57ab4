"""The recorders' file formats. A new one is a reader, and a row in `LAYOUTS`.

Planning uses this table too, so a reader imports torch or numpy only when it runs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from tensorkiln.core.errors import InputError
from tensorkiln.probes.snapshot import Place, Snapshot

# Mapping keeps unwanted layers out of memory, but kills the process if the recorder rewrites the
# file meanwhile. So only files that are too large to read whole are mapped.
_MAP_ABOVE_BYTES = 200_000_000


@dataclass(frozen=True)
class Layout:
    files: str
    """A glob below the family's root."""
    prompt_id: str
    """A regular expression that finds the prompt's number in such a path."""
    read: Callable[[Path, Sequence[Place]], Snapshot]
    self_describing: bool = False
    """Whether the files hold their own timesteps and coords."""


def _read_self_forcing(path: Path, wanted: Sequence[Place]) -> Snapshot:
    saved = _load(path)
    layers = _field(saved, "records", Mapping)
    records = {}
    for place in wanted:
        layer = layers.get(f"block_{place.layer}_hidden")
        if isinstance(layer, Mapping) and (key := f"{place.chunk}:{place.step}") in layer:
            records[place] = layer[key]
    return _described(records, saved, id_key="run_index")


def _read_causal_forcing(path: Path, wanted: Sequence[Place]) -> Snapshot:
    saved = _load(path)
    features = _field(saved, "features", Mapping)
    keys = {place: f"{place.layer}:{place.chunk}:{place.step}" for place in wanted}
    records = {place: features[key] for place, key in keys.items() if key in features}
    return _described(records, saved, id_key="prompt_id")


def _read_hy_worldplay(path: Path, wanted: Sequence[Place]) -> Snapshot:
    from tensorkiln.probes.npz import read_npz

    return read_npz(path, wanted)


def _load(path: Path) -> Any:
    from tensorkiln.probes.unpickle import load_plain

    return load_plain(path, mmap=path.stat().st_size > _MAP_ABOVE_BYTES)


def _field(saved: Any, key: str, kind: type) -> Any:
    if not isinstance(saved, Mapping) or key not in saved:
        raise InputError(f"has no {key!r}. Check that the root belongs to this family")
    value = saved[key]
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, kind):
        raise InputError(f"has a {type(value).__name__} as its {key!r}. Record it again")
    return value


def _described(records: dict[Place, Any], saved: Any, id_key: str) -> Snapshot:
    return Snapshot(
        records,
        prompt_id=int(_field(saved, id_key, Integral)),
        prompt=_field(saved, "prompt", str),
        seed=int(_field(saved, "seed", Integral)),
    )


LAYOUTS = {
    "self_forcing": Layout("runs/prompt_*.pt", r"runs/prompt_([0-9]+)\.pt$", _read_self_forcing),
    "causal_forcing": Layout(
        "runs/prompt_*/feature_snapshots.pt", r"runs/prompt_([0-9]+)/", _read_causal_forcing
    ),
    "hy_worldplay": Layout(
        "shard_gpu*/runs/prompt_*/forward/final_hidden_snapshots.npz",
        r"runs/prompt_([0-9]+)",
        _read_hy_worldplay,
        self_describing=True,
    ),
}
