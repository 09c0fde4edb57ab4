"""Rows of a plan -> tensors: pack their pictures by a budget of patches, and run the encoder."""

import math
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from threading import Event, Lock

import av
import PIL
import torch
from torch import Tensor

from tensorkiln.compute import devices
from tensorkiln.compute.agreement import Expected, agreement, dithered, limit_for
from tensorkiln.compute.lanes import drain_in_lanes, lane_count
from tensorkiln.compute.queued import when_ready
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import KilnError
from tensorkiln.core.files.members import Readable
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.progress import Advance, log
from tensorkiln.store.format.rows import Row, Setup, tensor_dtype
from tensorkiln.store.pipeline import BadInput
from tensorkiln.vision.decoding import Decoding, decode_again
from tensorkiln.vision.ming.checkpoint import digest_weights, find_tensors
from tensorkiln.vision.ming.encoder import MingImageEncoder
from tensorkiln.vision.ming.media import Media
from tensorkiln.vision.ming.patches import Picture, normalised, pack, to_patches
from tensorkiln.vision.ming.plain import PlainPass
from tensorkiln.vision.ming.preprocessing import Grid, Preprocessing
from tensorkiln.vision.settings import MediaSettings

_CPU_PATCH_BUDGET = 1024
_MAX_PATCHES_AT_ONCE = 65_536


class FileEncoder:
    def __init__(self, setup: Setup, settings: MediaSettings) -> None:
        source = ModelSource(**setup["model"])
        device = devices.choose_device(settings.device)
        self._model = model = MingImageEncoder(source, device, settings.compute_dtype)
        weights = digest_weights(find_tensors(source, model.architecture))
        if (weights, model.architecture.model_dump()) != (setup["weights"], setup["architecture"]):
            raise KilnError(f"{source.name} has changed since this run was planned. Run again.")
        self._plain_pass, self._exact_pass = PlainPass(model), PlainPass(model, exact=True)
        self._preprocessing = Preprocessing(**setup["preprocessing"])
        self._store_dtype: torch.dtype = getattr(torch, tensor_dtype(setup["store_dtype"]))
        self._budget = settings.patch_budget or _patch_budget(model)
        self._on_gpu = model.device.type == "cuda"
        self._most_lanes = lane_count(device)  # it depends on the thread that asks
        decoders = {"pillow": PIL.__version__, "av": av.__version__}
        self.record = devices.announce(device, model.dtype) | decoders
        self.loaded_at = time.time()

    def prepare(self, rows: Sequence[Row]) -> Decoding[list[Picture]]:
        """A unit's pixels would not fit in memory, so only its first files are decoded now."""
        lanes = self._lanes([_media_of(row).grid_thw for row in rows])
        ahead = 2 * lanes * self._budget // self._preprocessing.merge_size**2
        # The largest first: a lack of memory shows early, and small ones even out the lanes.
        return Decoding(
            rows, self._read, ahead, lambda row: [-math.prod(_media_of(row).grid_thw[1:])]
        )

    def encode(
        self, prepared: Decoding[list[Picture]], advance: Advance
    ) -> Sequence[Tensor | BadInput]:
        grids = {row.key: _media_of(row).grid_thw for row in prepared.rows}
        steps: dict[str, dict[int, Tensor]] = {key: {} for key in grids}
        refusals: dict[str, BadInput] = {}
        patches_left, lanes = sum(map(math.prod, grids.values())), self._lanes(grids.values())
        counting = Lock()

        def pictures() -> Iterator[Picture]:
            for row, result in prepared:
                if isinstance(result, BadInput):
                    refusals[row.key] = result
                else:
                    yield from result

        def budget() -> int:
            return min(self._budget, patches_left // lanes)

        def batches() -> Generator[list[Picture]]:
            nonlocal patches_left
            for batch in pack(pictures(), budget):
                patches_left -= sum(len(picture.patches) for picture in batch)
                yield batch

        def run(batch: list[Picture]) -> None:
            for picture, embeds in zip(batch, self._embed_in_memory(batch), strict=True):
                with counting:
                    steps[picture.key][picture.step] = embeds
                    advance(int(len(steps[picture.key]) == grids[picture.key][0]))

        with closing(prepared):
            drain_in_lanes(run, batches(), lanes, self._model.device)
        advance(len(refusals))
        return when_ready(
            self._model.device,
            lambda: [refusals.get(row.key) or _joined(steps.pop(row.key)) for row in prepared.rows],
        )

    def check(self, row: Row, tensor: Tensor) -> Check:
        """Against transformers' own tower, on the image or the clip's last time step alone."""
        pictures = decode_again(row, self._read)
        patches = normalised(pictures[-1].patches, self._preprocessing)
        grid, dtype, limit = pictures[-1].grid, self._model.dtype, limit_for(tensor.dtype)
        exact = self._exact_pass(patches, grid)
        stored = tensor[-len(exact) :]

        def rounded(draw: int) -> Tensor:
            return self._plain_pass(dithered(patches, draw, dtype), grid).flatten()

        if dtype == torch.float32:
            result = agreement(row.id, stored, Expected(exact, limit))
        else:  # single tokens may stray: judge the whole picture
            result = agreement(row.id, stored.flatten(), Expected(exact.flatten(), limit, rounded))
        if len(pictures) == 1:
            return result
        return replace(result, detail=f"{result.detail}, on the last of {len(pictures)} time steps")

    def _read(self, file: Readable, rows: Sequence[Row], stop: Event | None) -> list[list[Picture]]:
        media, key = _media_of(rows[0]), rows[0].key
        steps = to_patches(media.decode(file, self._preprocessing, stop), self._preprocessing)
        grid = (1, *media.grid_thw[1:])
        return [[Picture(key, step, patches, grid) for step, patches in enumerate(steps)]]

    def _lanes(self, grids: Collection[Grid]) -> int:
        """Fewer lanes get more cores each."""
        largest = max(self._budget, *(height * width for _, height, width in grids))
        pictures = sum(steps for steps, _, _ in grids)
        fitting = max(1, _MAX_PATCHES_AT_ONCE // largest)
        return min(self._most_lanes, pictures, fitting)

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
        """On a GPU, both copies are asynchronous: the results are valid only `when_ready`."""
        sizes = [len(picture.patches) for picture in batch]
        shape = sum(sizes), batch[0].patches.shape[1]
        staged = torch.empty(shape, dtype=torch.uint8, pin_memory=self._on_gpu)
        torch.cat([picture.patches for picture in batch], out=staged)
        patches = normalised(staged.to(self._model.device, non_blocking=True), self._preprocessing)
        grids = torch.tensor([picture.grid for picture in batch])
        embeds = self._model(patches, grids)["image_embeds"].to(self._store_dtype)
        on_host = embeds.to("cpu", non_blocking=True)  # torch pins the target of such a copy
        return list(on_host.split([size // self._preprocessing.merge_size**2 for size in sizes]))


def _media_of(row: Row) -> Media:
    return Media.model_validate_json(row.info or "")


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
