"""The names and layouts that `save_pretrained` writes, where a model's own are others.

transformers 5 fuses experts and moves towers in memory. Other loaders know only what it saves.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from tensorkiln.checkpoints.plan import ReleasePlan
from tensorkiln.checkpoints.readers.stored import DerivedTensor, Weight
from tensorkiln.checkpoints.readers.tensors import read_tensor

Group = tuple[str, ...]
"""Names in memory that are saved together: one, unless they are fused on the way."""


def with_saved_names(plan: ReleasePlan, model: Any) -> ReleasePlan:
    """`model` is new, and on the meta device. Every tensor stays in the shard planned for it."""
    weights = plan.export.tensors
    if plan.keeps_lora or plan.export.is_diffusers or weights.keys() - model.state_dict().keys():
        return plan

    def saved_shapes(group: Group) -> dict[str, tuple[int, ...]]:
        shells = {name: torch.empty(weights[name].shape, device="meta") for name in group}
        return {n: tuple(one.shape) for n, one in revert_weight_conversion(model, shells).items()}

    wanted = saved_shapes(tuple(weights))
    if wanted == {name: weight.shape for name, weight in weights.items()}:
        return plan

    @lru_cache(maxsize=1)  # one tensor of experts gives hundreds, one after another
    def saved(group: Group) -> dict[str, Tensor]:
        state = {name: read_tensor(weights[name], "float32") for name in group}
        return dict(revert_weight_conversion(model, state))

    tensors: dict[str, Weight] = {}
    shards: dict[str, list[str]] = {file: [] for file in plan.shards}
    file_of = {name: file for file, names in plan.shards.items() for name in names}
    uncast = set()
    for group in _groups(list(weights), wanted, saved_shapes):
        inputs = tuple(weights[name] for name in group)
        for name, shape in saved_shapes(group).items():
            if inputs[0].dtype in ("float32", "bfloat16", "float16"):
                compute = partial(_one_of, saved, group, name)
                tensors[name] = DerivedTensor(name, inputs[0].dtype, shape, inputs, compute)
            else:
                tensors[name] = inputs[0]
            shards[file_of[group[0]]].append(name)
            uncast |= {name} if group[0] in plan.export.uncast else set()
    export = replace(plan.export, tensors=tensors, uncast=uncast)
    return replace(plan, export=export, tensors=tensors, shards=shards)


def _one_of(saved: Callable[[Group], dict[str, Tensor]], group: Group, name: str) -> Tensor:
    return saved(group)[name]


def _groups(
    names: list[str],
    wanted: dict[str, tuple[int, ...]],
    saved_shapes: Callable[[Group], dict[str, tuple[int, ...]]],
) -> list[Group]:
    """The smallest sets of neighbours that are saved as they would be with the whole model."""

    def stands_alone(group: Group) -> bool:
        try:
            return saved_shapes(group).items() <= wanted.items()
        except Exception:  # transformers cannot fuse a part of a group
            return False

    groups: list[Group] = []
    for depth in range(max(name.count(".") for name in names) + 2):
        by_parent: dict[tuple[str, ...], list[str]] = {}
        for name in names:
            parts = name.split(".")
            by_parent.setdefault(tuple(parts[: max(0, len(parts) - depth)]), []).append(name)
        found = list(filter(stands_alone, map(tuple, by_parent.values())))
        groups, done = groups + found, {name for group in found for name in group}
        names = [name for name in names if name not in done]
    return groups
