"""The text encoder that the store drives: the fastest way that has been proven on this model."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict

import torch
from torch import Tensor

from tensorkiln.compute import devices
from tensorkiln.compute.agreement import limit_for
from tensorkiln.core.checks import Check
from tensorkiln.core.progress import Advance, log
from tensorkiln.core.records import Json
from tensorkiln.store.rows import Row
from tensorkiln.text import model_files
from tensorkiln.text.architectures import fastest_path
from tensorkiln.text.budget import default_budget, has_linear_attention, uses_fla
from tensorkiln.text.passes import Passes
from tensorkiln.text.reference import Reference, prompt_too_large
from tensorkiln.text.settings import EmbedSettings
from tensorkiln.text.trial import choose_path


class TextEncoder:
    def __init__(self, job: Json, settings: EmbedSettings, trial: Sequence[Row]) -> None:
        self._device = devices.choose_device(settings.device)
        dtype = devices.choose_dtype(settings.compute_dtype, self._device)
        self._reference = reference = Reference(job, self._device, dtype)
        self._recipe, self._width = reference.recipe, job["width"]
        source, files, config = reference.source, reference.files, reference.config
        self.loaded_at = time.time()

        text_config = model_files.text_config(config)
        on_gpu = self._device.type == "cuda"
        if on_gpu and has_linear_attention(text_config) and not uses_fla(self._device):
            log.warning(
                "%s has linear attention, which is slow on a GPU without flash-linear-attention. "
                "Install it: pip install flash-linear-attention.",
                source.name,
            )
        known = fastest_path(source.json(files.config), self._recipe)
        fastest = known if settings.fast_path == "auto" else settings.fast_path
        self._passes = Passes(reference.model, self._recipe, causal=known in ("tree", "prefix"))
        self._budget = settings.token_budget or default_budget(text_config, self._device, dtype)
        self._verdict = choose_path(
            fastest,
            [ids for ids in self.prepare(trial) if ids],
            lambda path, sequences: self._run(path, sequences, lambda _: None, trial=True),
            reference.plain,
            limit_for(dtype, getattr(torch, self._recipe.store_dtype)),
        )
        backend = {"backend": "transformers"}
        self.record = devices.describe(self._device, dtype) | backend | asdict(self._verdict)

    def prepare(self, rows: Sequence[Row]) -> list[list[int]]:
        return self._reference.tokens(rows)

    def encode(self, prepared: list[list[int]], advance: Advance) -> list[Tensor]:
        tensors = self._run(self._verdict.path, prepared, advance)
        if self._verdict.path == "tree":
            # A mask does not stop a NaN, so one prompt's spoils its neighbours in the tree.
            for number, states in enumerate(tensors):
                if states[:, 0].isnan().any():
                    [tensors[number]] = self._run("plain", [prepared[number]], lambda _: None)
        # On a CPU the weights may be mapped from their file, and would change with it.
        self._reference.require_planned()
        return [self._reference.stored_part(states) for states in tensors]

    def check(self, row: Row, tensor: Tensor) -> Check | None:
        remedy = "Try --fast-path padded, or plain."
        return self._reference.check(row, tensor, self._verdict.limit, remedy)

    def _run(
        self, path: str, sequences: list[list[int]], advance: Advance, *, trial: bool = False
    ) -> list[Tensor]:
        empty = torch.empty(0, self._width, dtype=getattr(torch, self._recipe.store_dtype))
        done = {number: empty for number, ids in enumerate(sequences) if not ids}
        advance(len(done))
        while left := {n: ids for n, ids in enumerate(sequences) if n not in done}:
            try:
                with closing(self._passes.run(path, left, self._budget, trial=trial)) as parts:
                    for part in parts:
                        done |= part
                        advance(len(part))
            except (RuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error):
                    raise
                self._halve_budget(max(map(len, left.values())))
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return [done[number] for number in range(len(sequences))]

    def _halve_budget(self, longest: int) -> None:
        if self._budget == 1:
            raise prompt_too_large(longest)
        self._budget //= 2
        log.warning("Out of memory. Going on with a budget of %s tokens.", f"{self._budget:,}")
