"""DeepSpeed's ZeRO checkpoints: the master weights lie in flat vectors, a part on each rank."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorkiln.checkpoints.readers.archive import (
    Placeholder,
    SavedTensor,
    expecting,
    read_archives,
    require_tensor,
)
from tensorkiln.checkpoints.readers.stored import Index, Shape, StoredTensor, mixture, not_whole
from tensorkiln.checkpoints.runs.names import progress_of
from tensorkiln.checkpoints.sources import SourceFiles, names_in
from tensorkiln.core.errors import InputError
from tensorkiln.core.wording import some

STATE_FILE = re.compile(r".*_(model|optim)_states\.pt")
_OPTIMIZER = re.compile(r"((?:bf16_)?zero_pp_rank_)\d+_mp_rank_00_optim_states\.pt")
_MODEL = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_00_model_states\.pt")
_ONE_MODEL = "mp_rank_00_model_states.pt"


class _Vector:
    """Several saved vectors, read as one from front to back."""

    def __init__(self, parts: list[SavedTensor]) -> None:
        self._parts = [part for part in reversed(parts) if part.shape[0]]

    @property
    def left(self) -> int:
        return sum(part.shape[0] for part in self._parts)

    def take(self, count: int) -> list[SavedTensor]:
        taken = []
        while count and self._parts:
            part = self._parts.pop()
            size = min(count, part.shape[0])
            taken.append(part.part(0, size))
            if size < part.shape[0]:
                self._parts.append(part.part(size, part.shape[0] - size))
            count -= size
        return taken


def why_unsaved(folder: Path, names: list[str]) -> str | None:
    """DeepSpeed names a step in `latest` once every rank has saved it."""
    latest = folder.parent / "latest"
    tag = latest.read_text("utf-8-sig", "replace").strip() if latest.is_file() else folder.name
    if not progress_of(tag).is_before(progress_of(folder.name)):
        return None
    return (
        f"{latest} names {tag}, so it is still being saved. Wait for it, or write its name into "
        "that file if it is whole."
    )


def read_index(folder: Path, sources: SourceFiles) -> Index:
    names = list(filter(STATE_FILE.fullmatch, names_in(folder)))
    if split := [n for n in names if not (_OPTIMIZER.fullmatch(n) or _MODEL.fullmatch(n))]:
        raise InputError(
            f"{folder} has {some(split, 2)}, so the model is split by tensor, pipeline or expert "
            "parallelism. Only ZeRO's sharding is read. Export it with its training code."
        )
    if (folder / "offloaded_tensors").is_dir():
        raise InputError(
            f"{folder} has master weights that were offloaded to NVMe, which are not read. Call "
            'the engine\'s save_16bit_model(FOLDER, "checkpoint.pt"), and convert that folder.'
        )
    with expecting(folder, "DeepSpeed"):
        optimizers = _optimizers(folder, names, sources)
        # ZeRO 1 in bfloat16 with float32 gradients has an optimizer that records no stage.
        stage = optimizers[0].get("zero_stage", 1)
        # An enum's member is pickled by its value, but by its name in Python 3.11.2.
        stage = stage.arguments[-1] if isinstance(stage, Placeholder) else stage
        is_stage_3 = stage in (3, "weights")
        ranks = [f"zero_pp_rank_{rank}_{_ONE_MODEL}" for rank in range(len(optimizers))]
        files = ranks if is_stage_3 else [_ONE_MODEL]
        models = read_archives(folder, files, sources)
        steps = {model["global_steps"]: name for model, name in zip(models, files, strict=True)}
        if len(steps) > 1:
            raise mixture(folder, " and ".join(f"{n} is of step {at}" for at, n in steps.items()))

        model = models[0]
        if model.get("ds_autoep_layers") or model.get("autoep_layers"):
            raise InputError(
                f"{folder} has experts that AutoEP split. Export it with its training code."
            )
        read = _stage_3 if is_stage_3 else _stages_1_and_2
        index = {stored.key: stored for stored in read(folder, models, optimizers)}
        for name in model["buffer_names"]:
            if isinstance(buffer := model["module"].get(name), SavedTensor):
                index[name] = buffer.whole(name)
        for name, original in model["shared_params"].items():
            if original in index:
                index[name] = replace(index[original], key=name, path=(name,))
    return index


def _optimizers(folder: Path, names: list[str], sources: SourceFiles) -> list[dict[str, Any]]:
    found = list(filter(None, map(_OPTIMIZER.fullmatch, names)))
    if not found:
        raise not_whole(
            folder, ["the *_optim_states.pt files, which hold the weights, are missing"]
        )
    [first] = read_archives(folder, [found[0][0]], sources)
    counts = first["optimizer_state_dict"]["partition_count"]
    count = max(counts) if isinstance(counts, list) else counts
    files = [f"{found[0][1]}{rank}_mp_rank_00_optim_states.pt" for rank in range(count)]
    if extra := sorted({name[0] for name in found} - set(files)):
        raise mixture(folder, f"{count} ranks saved it, and it also has {some(extra)}")
    states = [one["optimizer_state_dict"] for one in read_archives(folder, files, sources)]
    steps = {_steps(state): name for state, name in zip(states, files, strict=True)}
    if len(steps) > 1:
        raise mixture(folder, f"the optimizer's step differs in {some(steps.values())}")
    return states


def _steps(state: dict[str, Any]) -> object:
    """The optimizer's own count, where it keeps one: as a number, or as a tensor's bytes."""
    inner = state.get("base_optimizer_state") or state.get("optimizer_state_dict")
    if not isinstance(inner, dict):
        return None
    holders = [*inner.get("state", {}).values(), *inner.get("param_groups", [])]
    step = next((holder["step"] for holder in holders if "step" in holder), None)
    if not isinstance(step, SavedTensor):
        return step
    with step.file.open("rb") as file:
        file.seek(step.offset)
        return file.read(step.length)


def _stages_1_and_2(
    folder: Path, models: list[Any], optimizers: list[Any]
) -> Iterator[StoredTensor]:
    """Each group's parameters lie end to end, and that vector is cut among the ranks."""
    [model] = models
    # Stage 1 does not list its frozen parameters: they are those that have no master.
    elsewhere = {*model["shared_params"], *model["buffer_names"]}.union(*model["param_shapes"])
    for name, one in model["module"].items():
        require_tensor(folder, name, one)
        if isinstance(one, SavedTensor) and name not in elsewhere:
            yield one.whole(name)
    paddings = optimizers[0].get("param_alignment_paddings")
    for group, shapes in enumerate(model["param_shapes"]):
        vector = _Vector([one["single_partition_of_fp32_groups"][group] for one in optimizers])
        for number, (name, shape) in enumerate(shapes.items()):
            stored = _flat(folder, name, shape, vector.take(math.prod(shape)))
            vector.take(paddings[group][number] if paddings else 0)
            working = model["module"].get(name)
            comparable = isinstance(working, SavedTensor) and working.shape == stored.shape
            yield replace(stored, copies=(working.whole(name),)) if comparable else stored
        if vector.left >= 2 * len(optimizers):  # more than its padding
            raise mixture(folder, f"group {group} has {vector.left:,} values too many")


def _stage_3(folder: Path, models: list[Any], optimizers: list[Any]) -> Iterator[StoredTensor]:
    """Each parameter is cut among the ranks, and each rank's parts lie end to end."""
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        parts = [model["frozen_param_fragments"][name] for model in models]
        yield _flat(folder, name, shape, parts)
    vectors = [_Vector(one["fp32_flat_groups"]) for one in optimizers]
    for shapes in models[0]["param_shapes"]:
        for name, shape in shapes.items():
            share = -(-math.prod(shape) // len(vectors))
            yield _flat(folder, name, shape, [part for one in vectors for part in one.take(share)])
    if left := sum(vector.left for vector in vectors):
        raise mixture(folder, f"the ranks have {left:,} values too many")


def _flat(folder: Path, name: str, shape: Shape, parts: list[SavedTensor]) -> StoredTensor:
    """What follows the last value is padding."""
    chunks, start = [], 0
    for part in _Vector(parts).take(math.prod(shape)):
        chunks.append(part.at((start,)))
        start += part.shape[0]
    if start < math.prod(shape):
        raise mixture(folder, f"the ranks' values end before those of {name}")
    dtype = parts[0].dtype if parts else "float32"
    return StoredTensor(name, (name,), dtype, tuple(shape), tuple(chunks), flat=True)
