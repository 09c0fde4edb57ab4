"""Rows of a plan -> tensors: decode ahead in threads, pack by patches, run the encoder."""

import os
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Event

import av
import PIL
import torch
from torch import Tensor

from tensorkiln.compute import devices
from tensorkiln.compute.agreement import agreement, limit_for
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import KilnError
from tensorkiln.core.fingerprint import Digests
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.progress import Advance, log
from tensorkiln.core.ranks import local_world_size
from tensorkiln.store.pipeline import Json
from tensorkiln.store.rows import Refusal, Row
from tensorkiln.vision.checkpoint import digest_weights, find_tensors
from tensorkiln.vision.encoder import MingImageEncoder
from tensorkiln.vision.media import Media, holding_content
from tensorkiln.vision.patches import Picture, normalised, pack, to_patches
from tensorkiln.vision.preprocessing import Preprocessing, UnreadableError
from tensorkiln.vision.settings import MediaSettings

_CPU_PATCH_BUDGET = 4096
_MAX_GPU_PATCH_BUDGET = 65_536
_MAX_DECODERS = 16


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
        rows = prepared
        parts: list[list[Tensor]] = [[] for _ in rows]
        refusals: dict[int, Refusal] = {}

        def pictures(decoded: Iterator[list[Picture] | Refusal]) -> Iterator[Picture]:
            for item, result in enumerate(decoded):
                if isinstance(result, Refusal):
                    refusals[item] = result
                    advance(1)
                else:
                    yield from result

        with closing(self._decoded_ahead(rows)) as decoded:
            for batch in pack(pictures(decoded), lambda: self._budget):
                for picture, embeds in zip(batch, self._embed_in_memory(batch), strict=True):
                    parts[picture.item].append(embeds)
                    if len(parts[picture.item]) * len(embeds) == rows[picture.item].length:
                        advance(1)
        if self._on_gpu:
            torch.cuda.synchronize(self._model.device)
        return [refusals.get(item) or _joined(own) for item, own in enumerate(parts)]

    def check(self, row: Row, tensor: Tensor) -> Check:
        """Against transformers' own blocks, on the image or the clip's last time step alone."""
        pictures = self._decode(0, row)
        if isinstance(pictures, Refusal):
            raise KilnError(f"{row.id}: {pictures.reason}. Run again.")
        patches = normalised(pictures[-1].patches, self._preprocessing)
        plain = self._model._embed(patches, [pictures[-1].grid], plain=True)
        stored = tensor[-len(plain) :]
        if plain.dtype != torch.float32:  # single tokens may stray, so judge the picture as a whole
            stored, plain = stored.flatten(), plain.flatten()
        return agreement(row.id, stored, plain, limit_for(plain.dtype, tensor.dtype))

    def _decoded_ahead(self, rows: Sequence[Row]) -> Generator[list[Picture] | Refusal]:
        """In order. Ahead by a file for each thread, or by two batches where that is more."""
        threads = min(_MAX_DECODERS, max(1, _cores() // local_world_size()))
        queue: deque[tuple[Future[list[Picture] | Refusal], int]] = deque()
        queued_patches, stop, pool = 0, Event(), ThreadPoolExecutor(threads)
        try:
            for item, row in enumerate(rows):
                patches = row.length * self._preprocessing.merge_size**2
                queue.append((pool.submit(self._decode, item, row, stop), patches))
                queued_patches += patches
                while len(queue) > threads and queued_patches > 2 * self._budget:
                    queued_patches -= queue[0][1]
                    yield queue.popleft()[0].result()
            while queue:
                yield queue.popleft()[0].result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)

    def _decode(self, item: int, row: Row, stop: Event | None = None) -> list[Picture] | Refusal:
        path, media = Path(row.source), Media.model_validate_json(row.info or "")
        try:
            with holding_content(path, row.key, Digests()):
                frames = media.decode(path, self._preprocessing, stop)
        except UnreadableError as error:
            return Refusal(f"{error} ({path})")
        grid = (1, *media.grid_thw[1:])
        return [Picture(item, step, grid) for step in to_patches(frames, self._preprocessing)]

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


def _joined(parts: list[Tensor]) -> Tensor:
    whole = torch.cat(parts)
    parts.clear()
    return whole


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _patch_budget(model: MingImageEncoder) -> int:
    if model.device.type != "cuda":
        return _CPU_PATCH_BUDGET
    shape = model.architecture
    # Counted as float32: the inputs, the shared buffers, and the position table's four taps.
    patch_bytes = 4 * (
        2 * shape.patch_values + 2 * shape.intermediate_size + 16 * shape.hidden_size
    )
    free_bytes, _ = torch.cuda.mem_get_info(model.device)
    return max(1, min(_MAX_GPU_PATCH_BUDGET, free_bytes // 2 // patch_bytes))
