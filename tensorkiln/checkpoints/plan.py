"""Plan: what a checkpoint would be converted into. Reads no tensor and imports no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import xxhash

from tensorkiln.checkpoints.dcp import StoredTensor, covers_exactly, digest_tensors, read_index
from tensorkiln.checkpoints.export import Export
from tensorkiln.checkpoints.families import family_of
from tensorkiln.checkpoints.runs import Checkpoint
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.checkpoints.sources import Sources
from tensorkiln.core.errors import InputError
from tensorkiln.core.headers import DTYPES, FLOATS


@dataclass(frozen=True)
class Plan:
    checkpoint: Checkpoint
    settings: ExportSettings
    index: dict[str, StoredTensor]
    export: Export
    sources: Sources

    def dtype_of(self, name: str) -> str:
        stored = self.export.tensors[name].dtype
        cast = stored in FLOATS and name not in self.export.uncast
        return self.export.dtype if cast else stored

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes of each written tensor."""
        return {
            name: math.prod(stored.shape) * DTYPES[self.dtype_of(name)].item_bytes
            for name, stored in self.export.tensors.items()
        }

    @cached_property
    def shards(self) -> dict[str, list[str]]:
        return cut_into_shards(self.sizes, self.settings.max_shard_bytes)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the tensors that are used. This alone reads them."""
        tensors = [*self.export.tensors.values(), *(head for head, _ in self.export.tied)]
        return digest_tensors(sorted(tensors, key=lambda stored: stored.key))

    def summary(self) -> dict[str, Any]:
        return {
            "epoch": self.checkpoint.number,
            "weights": "ema" if self.export.uses_ema else "raw",
            "dtype": self.export.dtype,
            "tensors": len(self.sizes),
            "bytes": sum(self.sizes.values()),
            "shards": len(self.shards),
        }

    def small_file_digests(self) -> dict[str, str]:
        return {name: xxhash.xxh3_128_hexdigest(text) for name, text in self.export.files.items()}


def plan(checkpoint: Checkpoint, settings: ExportSettings) -> Plan:
    sources = Sources()
    index = read_index(checkpoint.folder, sources)
    export = family_of(settings).adapt(checkpoint.folder, index, settings, sources)
    for stored in export.tensors.values():
        if stored.dtype not in DTYPES:
            raise InputError(
                f"{checkpoint.folder}: {stored.key} is {stored.dtype}, which cannot be converted. "
                "Save the unquantised weights."
            )
        if not covers_exactly(stored.shape, ((c.corner, c.shape) for c in stored.chunks)):
            raise InputError(
                f"{checkpoint.folder}: the saved pieces of {stored.key} leave a gap or overlap. "
                "Every rank must take part in the save; choose another checkpoint."
            )
    return Plan(checkpoint, settings, index, export, sources)


def cut_into_shards(sizes: Mapping[str, int], max_shard_bytes: int) -> dict[str, list[str]]:
    """The tensors of each file. One that is larger than the limit gets a file to itself."""
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if not shards or size > room:
            shards.append([])
            room = max_shard_bytes
        shards[-1].append(name)
        room -= size
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {
        f"model-{number:05d}-of-{len(shards):05d}.safetensors": names
        for number, names in enumerate(shards, start=1)
    }
