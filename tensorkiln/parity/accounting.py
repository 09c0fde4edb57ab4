"""How large the cache gets: predicted from one token, and held against a real, longer cache."""

import math
from dataclasses import dataclass

from tensorkiln.core.checks import Check
from tensorkiln.core.wording import some
from tensorkiln.parity.decoder import CacheLayer, Decoder

Shapes = list[dict[str, list[int]]]


@dataclass(frozen=True)
class CacheSize:
    positions: int
    shape_per_tensor_per_layer: list[int] | None
    """None where the tensors differ in shape; `layers` always has them all."""
    layers: Shapes
    scalars: int
    float32_bytes: int


def account(decoder: Decoder, length: int) -> tuple[CacheSize, Check]:
    """The size at the model's context limit; at `length`, for a model that has no limit."""
    _, cache = decoder.step([0], None, 0)
    positions = decoder.context_limit or length
    predicted, at_limit = (_grown(decoder.layers(cache), count) for count in (length, positions))

    _, cache = decoder.step([0] * (length - 1), cache, 0)
    wrong = [
        f"layer {number}"
        for number, (layer, shapes) in enumerate(zip(decoder.layers(cache), predicted, strict=True))
        if {name: list(tensor.shape) for name, tensor in layer.tensors.items()} != shapes
    ]
    detail = f"the real cache at {length} positions has the predicted shapes"
    if wrong:
        detail = f"at {length} positions, {some(wrong)} should have other shapes"

    every = [shape for layer in at_limit for shape in layer.values()]
    shared = every[0] if every and every.count(every[0]) == len(every) else None
    scalars = sum(map(math.prod, every))
    return (
        CacheSize(positions, shared, at_limit, scalars, 4 * scalars),
        Check("cache_size", not wrong, detail, len(wrong), 0, wrong),
    )


def _grown(layers: list[CacheLayer], positions: int) -> Shapes:
    grown = []
    for layer in layers:
        shapes = {name: list(tensor.shape) for name, tensor in layer.tensors.items()}
        for name in shapes.keys() & {"keys", "values"}:
            shapes[name][-2] = min(positions, layer.most_positions or positions)
        grown.append(shapes)
    return grown
