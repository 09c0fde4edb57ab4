"""Rows of a plan -> tensors: pack their pictures by a budget of patches, and run the encoder."""

import math
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from threading import Lock

import av
import PIL
import torch
from torch import Tensor

from tensorkiln.compute import devices
from tensorkiln.compute.agreement import agreement, limit_for
from tensorkiln.compute.lanes import in_lanes, lane_count
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import KilnError
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.progress import Advance, log
from tensorkiln.core.records import Json
from tensorkiln.store.rows import Refusal, Row
from tensorkiln.vision.checkpoint import digest_weights, find_tensors
from tensorkiln.vision.decoding import decode, decoded_ahead, media_of
from tensorkiln.vision.encoder import MingImageEncoder
from tensorkiln.vision.patches import Picture, normalised, pack
from tensorkiln.vision.preprocessing import Grid, Preprocessing
from tensorkiln.vision.settings import MediaSettings

_CPU_PATCH_BUDGET = 1024
_MAX_PATCHES_AT_ONCE = 65_536


class FileEncoder:
    def __init__(self, job: Json, settings: MediaSettings) -> None:
        source = ModelSource(**job["model"])
        device = devices.choose_device(settings.device)
        self._model = model = MingImageEncoder(source, device, settings.compute_dtype)
        weights = digest_weights(find_tensors(source, model.architecture))
        if (weights, model.architecture.model_dump()) != (job["weights"], job["architecture"]):
            raise KilnError(f"{source.name} has changed since this run was planned. Run again.")
        self._preprocessing = Preprocessing(**job["preprocessing"])
        self._store_dtype: torch.dtype = getattr(torch, job["store_dtype"])
        self._budget = settings.patch_budget or _patch_budget(model)
        self._on_gpu = model.device.type == "cuda"
        decoders = {"pillow": PIL.__version__, "av": av.__version__}
        self.record = devices.describe(device, model.dtype) | decoders
        self.loaded_at = time.time()

    def prepare(self, rows: Sequence[Row]) -> Sequence[Row]:
        """A unit's pixels would not fit in memory, so `encode` decodes as it goes."""
        return rows

    def encode(self, prepared: Sequence[Row], advance: Advance) -> list[Tensor | Refusal]:
        grids = {row.key: media_of(row).grid_thw for row in prepared}
        sizes = {key: height * width for key, (_, height, width) in grids.items()}
        # The largest first: a lack of memory shows early, and small ones even out the lanes.
        rows = sorted(prepared, key=lambda row: -sizes[row.key])
        steps: dict[str, dict[int, Tensor]] = {key: {} for key in grids}
        refusals: dict[str, Refusal] = {}
        patches_left, lanes = sum(map(math.prod, grids.values())), self._lanes(grids.values())
        taking, counting = Lock(), Lock()

        def pictures() -> Iterator[Picture]:
            for row, result in decoded:
                if isinstance(result, Refusal):
                    refusals[row.key] = result
                else:
                    yield from result

        def take_batch() -> list[Picture]:
            nonlocal patches_left
            with taking:
                batch = next(batches, [])
                patches_left -= sum(len(picture.patches) for picture in batch)
            return batch

        def run_lane(_: int) -> None:
            try:
                while batch := take_batch():
                    for picture, embeds in zip(batch, self._embed_in_memory(batch), strict=True):
                        with counting:
                            steps[picture.key][picture.step] = embeds
                            advance(int(len(steps[picture.key]) == grids[picture.key][0]))
            finally:
                with taking:  # after a failure, the other lanes end too
                    batches.close()

        batches = pack(pictures(), lambda: min(self._budget, patches_left // lanes))
        ahead = 2 * lanes * self._budget
        with closing(decoded_ahead(rows, self._preprocessing, ahead)) as decoded:
            list(in_lanes(run_lane, range(lanes), self._model.device))
        advance(len(refusals))
        if self._on_gpu:
            torch.cuda.synchronize(self._model.device)
        return [refusals.get(row.key) or _joined(steps.pop(row.key)) for row in prepared]

    def check(self, row: Row, tensor: Tensor) -> Check:
        """Against transformers' own blocks, on the image or the clip's last time step alone."""
        pictures = decode(row, self._preprocessing)
        if isinstance(pictures, Refusal):
            raise KilnError(f"{row.id}: {pictures.reason}. Run again.")
        patches = normalised(pictures[-1].patches, self._preprocessing)
        plain = self._model._embed(patches, [pictures[-1].grid], plain=True)
        stored = tensor[-len(plain) :]
        if plain.dtype != torch.float32:  # single tokens may stray, so judge the picture as a whole
            stored, plain = stored.flatten(), plain.flatten()
        return agreement(row.id, stored, plain, limit_for(plain.dtype, tensor.dtype))

    def _lanes(self, grids: Collection[Grid]) -> int:
        """Fewer lanes get more cores each."""
        largest = max(self._budget, *(height * width for _, height, width in grids))
        pictures = sum(steps for steps, _, _ in grids)
        fitting = max(1, _MAX_PATCHES_AT_ONCE // largest)
        return min(lane_count(self._model.device), pictures, fitting)

    def _embed_in_memory(self, batch: list[Picture]) -> list[Tensor]:
        try:
            return self._embed(batch)
        except (MemoryError, RuntimeError) as error:
            if not devices.is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback holds the failed pass's tensors.
        patches = sum(len(picture.patches) for picture in batch)
        if len(batch) == 1:
            raise KilnError(
                f"Out of memory on one picture of {patches:,} patches. "
                "Lower --max-pixels or --video-max-pixels."
            )
        self._budget = min(self._budget, patches // 2)
        log.warning("Out of memory. Going on with %s patches a pass.", f"{self._budget:,}")
        smaller = pack(batch, lambda: self._budget)
        return [embeds for part in smaller for embeds in self._embed_in_memory(part)]

    def _embed(self, batch: list[Picture]) -> list[Tensor]:
        """On a GPU, both copies are asynchronous: the results are valid after a synchronise."""
        sizes = [len(picture.patches) for picture in batch]
        shape = sum(sizes), batch[0].patches.shape[1]
        staged = torch.empty(shape, dtype=torch.uint8, pin_memory=self._on_gpu)
        torch.cat([picture.patches for picture in batch], out=staged)
        patches = normalised(staged.to(self._model.device, non_blocking=True), self._preprocessing)
        grids = torch.tensor([picture.grid for picture in batch])
        embeds = self._model(patches, grids)["image_embeds"].to(self._store_dtype)
        on_host = embeds.to("cpu", non_blocking=True)  # torch pins the target of such a copy
        return list(on_host.split([size // self._preprocessing.merge_size**2 for size in sizes]))


def _joined(steps: dict[int, Tensor]) -> Tensor:
    return torch.cat([steps[step] for step in sorted(steps)])


def _patch_budget(model: MingImageEncoder) -> int:
    if model.device.type != "cuda":
        return _CPU_PATCH_BUDGET
    shape = model.architecture
    # Counted as float32: the inputs, the shared buffers, and the position table's four taps.
    patch_bytes = 4 * (
        2 * shape.patch_values + 2 * shape.intermediate_size + 16 * shape.hidden_size
    )
    free_bytes, _ = torch.cuda.mem_get_info(model.device)
    return max(1, min(_MAX_PATCHES_AT_ONCE, free_bytes // 2 // patch_bytes))
