"""The store's vocabulary: rows, the types of their tensors, and what decides those."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import xxhash

from tensorkiln.core.files.headers import ALL_DTYPES
from tensorkiln.core.files.records import Json

TRAINING_SET = "samples"
"""The pipeline of a catalogue whose rows hold no tensors, and point into caches."""
MIRRORED = "@mirrored"
"""It ends the id and the key of a picture's flipped copy."""
INT8_GROUP = 32
"""This many values along the last axis share a scale."""

Identity = Mapping[str, object]
Setup = Mapping[str, Any]
checksum = xxhash.xxh3_64_intdigest


class Row(NamedTuple):
    """Listed with the first three fields, then measured, given a unit, and stored."""

    id: str
    key: str
    """A digest of the content. With the identity, it decides the tensors."""
    source: str
    """The text, or the media file's path."""
    length: int = -1
    """Its tokens: the size called `length` in a shape, and what samplers sort by."""
    info: str | None = None
    """A JSON object of the pipeline's own facts about the row."""
    sizes: dict[str, int] | None = None
    """The other sizes that the shapes name."""
    origin: str | None = None
    """The file that listed it."""
    unit: int = -1
    file: str = ""
    places: Sequence[Sequence[int]] = ()
    """The offset and checksum of each of its tensors."""


class TensorType(NamedTuple):
    name: str
    dtype: str
    """As encoders give it and readers get it, by torch's name."""
    shape: Sequence[int | str]
    """A name stands for a size that each row has its own of."""
    int8: bool = False

    @classmethod
    def stored_as(cls, name: str, store_dtype: str, shape: Sequence[int | str]) -> Self:
        return cls(name, tensor_dtype(store_dtype), shape, store_dtype == "int8")

    def shape_of(self, row: Row) -> list[int]:
        sizes = row.sizes or {}
        return [
            one if isinstance(one, int) else row.length if one == "length" else sizes[one]
            for one in self.shape
        ]

    def stored_bytes(self, shape: Sequence[int]) -> int:
        if self.int8:
            return math.prod(shape[:-1]) * (shape[-1] + 2 * -(-shape[-1] // INT8_GROUP))
        return math.prod(shape) * ALL_DTYPES[self.dtype].item_bytes


@dataclass(frozen=True)
class Spec:
    """What all rows of a version share."""

    pipeline: str
    identity: Identity
    """Everything that decides a tensor, other than its row's content."""
    setup: Setup
    """What a worker needs to load the encoder. It is recorded, and decides nothing."""
    tensors: Sequence[TensorType]
    """The main one first."""

    @classmethod
    def of_json(cls, stored: Json) -> Self:
        tensors = [TensorType(*one) for one in stored["tensors"]]
        return cls(stored["pipeline"], stored["identity"], stored["setup"], tensors)

    def row_bytes(self, row: Row) -> int:
        return sum(one.stored_bytes(one.shape_of(row)) for one in self.tensors)

    @property
    def can_index(self) -> bool:
        """Whether a reader of `index.json` would get the main tensor."""
        return not self.tensors[0].int8


def tensor_dtype(store_dtype: str) -> str:
    return "bfloat16" if store_dtype == "int8" else store_dtype


def text_key(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())


def text_hash(text: str) -> int:
    return checksum(text.encode(errors="surrogatepass"))
