"""The recorders' file formats. A new one is a reader, and a row in `LAYOUTS`.

Planning uses this table too, so a reader imports torch or numpy only when it runs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.atomic import TEMPORARY_SUFFIX
from tensorkiln.probes.snapshots.snapshot import Place, Snapshot

RECORDED = "recorded"
"""The layout of our own recorder, whose files say which layers, chunks and steps they hold."""


@dataclass(frozen=True)
class SnapshotLayout:
    files: str
    """A glob below the family's root, with no `**`."""
    prompt_id: str
    """A regular expression that finds the prompt's number in such a path."""
    read: Callable[[Path, Sequence[Place]], Snapshot]
    self_describing: bool = False
    """Whether the files hold their own timesteps and coords."""
    maps: bool = False
    """Whether its reader wants a private copy of a large file, to map it."""
    misplaced: tuple[str, ...] = ()
    """Globs of snapshots that a copy or a download has left where `files` does not look."""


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
    from tensorkiln.probes.snapshots.npz import read_npz

    return read_npz(path, wanted)


def _read_recorded(path: Path, _: Sequence[Place]) -> Snapshot:
    from tensorkiln.probes.snapshots.recorded import read_recorded

    return read_recorded(path)


def _load(path: Path) -> Any:
    from tensorkiln.probes.read.unpickle import load_plain

    # A mapped file that the recorder writes again would kill the process.
    return load_plain(path, mmap=path.name.endswith(TEMPORARY_SUFFIX))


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
    "self_forcing": SnapshotLayout(
        "runs/prompt_*.pt", r"runs/prompt_([0-9]+)\.pt$", _read_self_forcing, maps=True
    ),
    "causal_forcing": SnapshotLayout(
        "runs/prompt_*/feature_snapshots.pt",
        r"runs/prompt_([0-9]+)/",
        _read_causal_forcing,
        maps=True,
    ),
    "hy_worldplay": SnapshotLayout(
        "shard_gpu*/runs/prompt_*/forward/final_hidden_snapshots.npz",
        r"runs/prompt_([0-9]+)",
        _read_hy_worldplay,
        self_describing=True,
    ),
    RECORDED: SnapshotLayout(
        "*.safetensors",
        r"^prompt_([0-9]+)\.safetensors$",
        _read_recorded,
        self_describing=True,
        misplaced=("*.safetensors.*", "*.SAFETENSORS", "*/prompt_*.safetensors"),
    ),
}
