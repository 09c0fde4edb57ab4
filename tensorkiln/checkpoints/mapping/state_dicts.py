"""Which of a checkpoint's tensors are the model's, and which are their moving averages."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from tensorkiln.checkpoints.export import by_plain_name, without_wrappers
from tensorkiln.checkpoints.readers.stored import Index, StoredTensor
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.headers import FLOATS
from tensorkiln.core.wording import some

HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|embeddings)\.weight$")
_OPTIMIZER = re.compile(r"(^|\.)optim(izers?)?(_state(_dict)?)?\.")
_OPTIMIZER_STATE = re.compile(r"(?:^|\.)state\.(?P<parameter>.+)\.(?P<kind>\w+)$")
_EMA = re.compile(r"(?<![a-z])(ema|averaged)(?![a-z])", re.IGNORECASE)
# torchtitan keeps an EMA as an optimizer's state, under the name of its decay.
_TITAN_EMA = re.compile(r"ema\.state\.(?P<parameter>.+)\.ema_params\.(?P<kind>.+)")

Home = tuple[str, ...]
"""The keys under which a state dict is nested."""
StateDicts = dict[Home, list[StoredTensor]]


@dataclass(frozen=True)
class ModelState:
    weights: Index
    """By the trainer's names."""
    raw: Index
    """The trained tensor behind each average in the optimizer's state, by the average's key."""
    dropped: dict[str, list[str]]
    uses_ema: bool
    notes: list[str]


def embedding_among(names: Iterable[str]) -> str | None:
    """The name of the input embedding, where only one can be it."""
    found = list(filter(_EMBEDDING.search, names))
    return found[0] if len(found) == 1 else None


def model_state(folder: Path, index: Index, use_ema: bool | None) -> ModelState:
    optimizer = [key for key in index if _OPTIMIZER.search(key)]
    states = _state_dicts([t for t in index.values() if not _OPTIMIZER.search(t.key)])
    in_optimizer = any(key.endswith(".param_ema") for key in optimizer)
    ema_apart = bool(use_ema) and not in_optimizer
    home = _ema_home(folder, states) if ema_apart else _model_home(folder, states)
    # torch's AveragedModel keeps a count beside the weights.
    weights = by_plain_name((t.path[-1], t) for t in states[home] if t.path[-1] != "n_averaged")
    model_keys = {stored.key for stored in weights.values()}

    averages = {} if use_ema is False else _averages(folder, index, optimizer, weights)
    notes = []
    if use_ema is None and not averages:
        notes.append(_why_not_ema(states, home))
    outside = sorted(index.keys() - model_keys - set(optimizer))
    if unused := _weight_groups([index[key] for key in outside], states):
        notes.append(f"The weights under {some(unused)} are not used.")
    used = {stored.key for stored in averages.values()}
    dropped = {
        "optimizer state": [key for key in optimizer if key not in used],
        "raw weights, not used": [weights[name].key for name in averages],
        "outside the model's state": outside,
    }
    raw = {stored.key: weights[name] for name, stored in averages.items()}
    return ModelState(weights | averages, raw, dropped, ema_apart or bool(averages), notes)


def _state_dicts(tensors: list[StoredTensor]) -> StateDicts:
    states: StateDicts = {}
    for stored in tensors:
        if ema := _TITAN_EMA.fullmatch(stored.key):
            stored = replace(stored, path=("ema", ema["kind"], ema["parameter"]))
        # At the top level, a name with no dot is the trainer's: a step count, a random state.
        if "." in stored.key:
            states.setdefault(stored.path[:-1], []).append(stored)
    return states


def _named_homes(states: StateDicts) -> list[Home]:
    """Those of the state dicts that have a model's names."""
    ends = (".weight", ".lora_embedding_A")
    return sorted(
        home for home, held in states.items() if any(t.path[-1].endswith(ends) for t in held)
    )


def _is_ema(home: Home) -> bool:
    return bool(_EMA.search(".".join(home)))


def _dotted(homes: list[Home]) -> str:
    return some(".".join(home) for home in homes)


def _model_home(folder: Path, states: StateDicts) -> Home:
    """Where the trainer nested the model's own state dict."""
    homes = _named_homes(states)
    named = [home for home in homes if home[-1:] in ((), ("model",))] or homes
    if len(chosen := [home for home in named if not _is_ema(home)] or named) != 1:
        raise InputError(
            f"{folder} should hold one state dict with Hugging Face names, and has "
            f'{_dotted(homes) or "none"}. Save the model\'s state dict under "model".'
        )
    return chosen[0]


def _ema_home(folder: Path, states: StateDicts) -> Home:
    if len(homes := list(filter(_is_ema, _named_homes(states)))) == 1:
        return homes[0]
    found = "no EMA weights, as a state dict or as param_ema in the optimizer's state"
    if homes:
        found = f"several EMA state dicts: {_dotted(homes)}"
    elif unnamed := sorted(filter(_is_ema, states)):
        found = f"EMA weights under {_dotted(unnamed)}, but without the model's names"
    raise InputError(
        f'{folder} has {found}. Save one state dict of the averaged model under "ema", or pass '
        "--ckpt-use-ema false for the raw weights."
    )


def _why_not_ema(states: StateDicts, home: Home) -> str:
    if _is_ema(home):
        return f"The weights are those under {_dotted([home])}, as they were saved."
    if len(beside := list(filter(_is_ema, _named_homes(states)))) == 1:
        return f"These are the raw weights; --ckpt-use-ema true takes {_dotted(beside)} instead."
    return "The checkpoint has no EMA, so these are the raw weights."


def _weight_groups(tensors: list[StoredTensor], states: StateDicts) -> list[str]:
    """The places of those that could be weights, as no step count or random state is."""
    homes = set(_named_homes(states))
    places = {
        stored.path[:-1] if stored.path[:-1] in homes - {()} else stored.path[:1]
        for stored in tensors
        if stored.dtype in FLOATS and math.prod(stored.shape) > 1
    }
    return sorted(".".join(place) for place in places)


def _averages(
    folder: Path,
    index: Index,
    optimizer: list[str],
    weights: Index,
) -> Index:
    """The EMA of every trained parameter, or of none. Buffers and frozen ones have no state."""
    trained, averages = set(), {}
    for key in optimizer:
        if state := _OPTIMIZER_STATE.search(without_wrappers(key)):
            trained.add(state["parameter"])
            if state["kind"] == "param_ema":
                averages[state["parameter"]] = index[key]
    unmatched = (trained - averages.keys()) | (averages.keys() - weights.keys() - {HEAD})
    if averages and unmatched:
        raise InputError(
            f"{folder}: EMA and parameters do not pair up at {some(sorted(unmatched))}. "
            "For the raw weights, pass --ckpt-use-ema false."
        )
    return {name: averages[name] for name in weights if name in averages}
