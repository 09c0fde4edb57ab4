"""Plan: what a checkpoint would be converted into. Reads no tensor and imports no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from tensorkiln.checkpoints.export import Export, json_file
from tensorkiln.checkpoints.families import family_of
from tensorkiln.checkpoints.readers.stored import (
    DerivedTensor,
    Index,
    Weight,
    covers_exactly,
    digest_tensors,
    stored_in,
    with_inputs,
)
from tensorkiln.checkpoints.readers.table import read_index
from tensorkiln.checkpoints.runs.listing import Checkpoint
from tensorkiln.checkpoints.runs.places import WITNESS, step_folders
from tensorkiln.checkpoints.settings import ExportSettings
from tensorkiln.checkpoints.sources import SourceFiles
from tensorkiln.core.errors import InputError
from tensorkiln.core.files.headers import DTYPES
from tensorkiln.core.fingerprint import digest_file, digest_json


@dataclass(frozen=True)
class ReleasePlan:
    checkpoint: Checkpoint
    settings: ExportSettings
    index: Index
    export: Export
    sources: SourceFiles
    witness: Path | None
    tensors: dict[str, Weight]
    """What is written: the export's tensors, or an adapter's."""
    files: dict[str, bytes]
    shards: dict[str, list[str]]

    @property
    def keeps_lora(self) -> bool:
        return self.settings.lora == "keep"

    @property
    def stem(self) -> str:
        """The name that the library looks for."""
        if self.keeps_lora:
            return "adapter_model"
        return "diffusion_pytorch_model" if self.export.is_diffusers else "model"

    def dtype_of(self, name: str) -> str:
        return self.export.dtype_of(name, self.tensors[name])

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes of each written tensor."""
        return {
            name: math.prod(weight.shape) * DTYPES[self.dtype_of(name)].item_bytes
            for name, weight in self.tensors.items()
        }

    @property
    def used(self) -> list[Weight]:
        return [*self.export.tensors.values(), *(head for head, _ in self.export.tied)]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the tensors that are used, and of the witness. This alone reads them."""
        derived = (one for one in with_inputs(self.used) if isinstance(one, DerivedTensor))
        more = sorted({f"{one.key} {one.settings}" for one in derived if one.settings})
        more += [digest_file(self.witness)] if self.witness else []
        digest = digest_tensors(stored_in(self.used))
        return digest_json([digest, *more]) if more else digest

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
        return {name: xxhash.xxh3_128_hexdigest(text) for name, text in self.files.items()}


def plan(checkpoint: Checkpoint, settings: ExportSettings) -> ReleasePlan:
    sources = SourceFiles()
    index = read_index(checkpoint.folder, sources)
    export = family_of(settings).adapt(checkpoint.folder, index, settings, sources)
    for stored in stored_in(export.tensors.values()):
        if stored.dtype not in DTYPES:
            raise InputError(
                f"{checkpoint.folder}: {stored.key} is {stored.dtype}, which cannot be converted. "
                "Save the unquantised weights."
            )
        if not covers_exactly(stored.chunked_shape, ((c.corner, c.shape) for c in stored.chunks)):
            raise InputError(
                f"{checkpoint.folder}: the saved pieces of {stored.key} leave a gap or overlap. "
                "Every rank must take part in the save; choose another checkpoint."
            )
    witness = sources.first(folder / WITNESS for folder in step_folders(checkpoint.folder))
    tensors, files = _written(checkpoint, settings, export)
    whole = ReleasePlan(checkpoint, settings, index, export, sources, witness, tensors, files, {})
    # peft reads an adapter from one file only.
    limit = sum(whole.sizes.values()) if whole.keeps_lora else settings.max_shard_bytes
    return replace(whole, shards=cut_into_shards(whole.sizes, limit, whole.stem))


def _written(
    checkpoint: Checkpoint, settings: ExportSettings, export: Export
) -> tuple[dict[str, Weight], dict[str, bytes]]:
    if settings.lora and not export.lora:
        raise InputError(f"{checkpoint.folder} has no LoRA. Leave out --lora.")
    if settings.lora != "keep" or not export.lora:
        return export.tensors, export.files
    if export.lora.changed_its_base:
        raise InputError(
            f"The LoRA in {checkpoint.folder} changed its base weights when it was initialised, so "
            "it fits no other copy of the model. Use --lora merge."
        )
    # With config.json beside it, transformers would take the folder for a whole model.
    files = {name: text for name, text in export.files.items() if name != "config.json"}
    return export.lora.tensors, files | {"adapter_config.json": json_file(export.lora.config)}


def cut_into_shards(
    sizes: Mapping[str, int], max_shard_bytes: int, stem: str = "model"
) -> dict[str, list[str]]:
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
        return {f"{stem}.safetensors": shards[0]}
    return {
        f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors": names
        for number, names in enumerate(shards, start=1)
    }
