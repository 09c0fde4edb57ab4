"""Where a checkpoint keeps each piece of each tensor. Every reader gives this."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from tensorkiln.core.errors import InputError
from tensorkiln.core.wording import listing

if TYPE_CHECKING:
    from torch import Tensor

DTYPE_NAME = re.compile(r"bool|(b?float|u?int|complex)\d\w*")
_READ_BYTES = 1 << 20

Shape = tuple[int, ...]


class NotWholeError(InputError):
    """A rank file is missing or short: the checkpoint is being copied or pruned, or is damaged."""


@dataclass(frozen=True)
class Chunk:
    """A box within a tensor, and the byte range where one rank put it."""

    corner: Shape
    shape: Shape
    file: Path
    offset: int
    length: int
    strides: Shape | None = None
    """Given where the bytes are bare values. Otherwise they are what `torch.save` writes."""
    member: str | None = None
    """The entry that holds the values, where the file is a zip archive."""


@dataclass(frozen=True)
class StoredTensor:
    key: str
    path: tuple[str, ...]
    """Where it stood in the nested state dict; `key` is this, joined by dots."""
    dtype: str
    shape: Shape
    chunks: tuple[Chunk, ...]
    flat: bool = False
    """Whether the chunks are ranges of the flattened tensor."""
    copies: tuple["StoredTensor", ...] = ()
    """Other files' copies of it, perhaps rounded. They differ where two steps were mixed."""

    @property
    def chunked_shape(self) -> Shape:
        return (math.prod(self.shape),) if self.flat else self.shape


@dataclass(frozen=True)
class DerivedTensor:
    """A tensor that is computed from stored ones: split, permuted or merged."""

    key: str
    dtype: str
    shape: Shape
    inputs: tuple["Weight", ...]
    compute: Callable[[], "Tensor"]
    settings: str = ""
    """What else its values depend on, where the release's config does not say it."""


Weight = StoredTensor | DerivedTensor
Index = dict[str, StoredTensor]


def with_inputs(weights: Iterable[Weight]) -> list[Weight]:
    """These, and all that they are computed from."""
    return [
        found
        for weight in weights
        for found in (weight, *with_inputs(getattr(weight, "inputs", ())))
    ]


def stored_in(weights: Iterable[Weight]) -> list[StoredTensor]:
    """The stored tensors behind these, each once, by key."""
    stored = {one.key: one for one in with_inputs(weights) if isinstance(one, StoredTensor)}
    return [stored[key] for key in sorted(stored)]


def not_whole(folder: Path, problems: list[str]) -> NotWholeError:
    headline = f"{folder} is not whole. Copy it again, or choose another checkpoint:"
    return NotWholeError(listing(headline, problems))


def mixture(folder: Path, evidence: str) -> InputError:
    return InputError(
        f"{folder} is a mixture of two saves: {evidence}. Copy it again into an empty folder, or "
        "choose another checkpoint."
    )


def covers_exactly(shape: Shape, boxes: Iterable[tuple[Shape, Shape]]) -> bool:
    """Whether the boxes (corner, shape) fill `shape` with no gap and no overlap.

    Count each box's vertices with alternating signs: where boxes meet, their vertices cancel, and
    only an exact cover leaves those of the whole. Comparing pairs would be too slow for many ranks.
    """
    vertices: Counter[Shape] = Counter()
    whole = ((0,) * len(shape), shape)
    for weight, (corner, size) in [(-1, whole), *((1, box) for box in boxes)]:
        ends = [((start, 1), (start + n, -1)) for start, n in zip(corner, size, strict=False)]
        for vertex in product(*ends):
            sign = math.prod(sign for _, sign in vertex)
            vertices[tuple(position for position, _ in vertex)] += weight * sign
    return not any(vertices.values())


def digest_tensors(tensors: Sequence[StoredTensor]) -> str:
    """A digest of these tensors' bytes. The rest of the checkpoint is not read."""
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(_READ_BYTES))
    for tensor in tensors:
        for chunk in tensor.chunks:
            digest.update(repr((tensor.key, chunk.corner)).encode())
            with chunk.file.open("rb", buffering=0) as file:
                file.seek(chunk.offset)
                left = chunk.length
                while count := file.readinto(buffer[:left]):
                    digest.update(buffer[:count])
                    left -= count
    return digest.hexdigest()
