"""The text encoder that the store drives: the fastest way that passes its trial on this model."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict

import torch
from torch import Tensor

from tensorkiln.compute import devices
from tensorkiln.compute.queued import when_ready
from tensorkiln.core.checks import Check
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.progress import Advance, log
from tensorkiln.store.format.rows import Row
from tensorkiln.text import model_files
from tensorkiln.text.forward.budget import CPU_GROWTH, default_budget
from tensorkiln.text.forward.delta_rule import lacks_fla
from tensorkiln.text.forward.head import LanguageHead
from tensorkiln.text.forward.passes import Passes
from tensorkiln.text.forward.trial import choose_path, filler
from tensorkiln.text.model import beside_each
from tensorkiln.text.reference import ReferenceModel, prompt_too_large
from tensorkiln.text.settings import EmbedSettings
from tensorkiln.text.setup import TextSetup

Stored = Tensor | dict[str, Tensor]


class TextEncoder:
    def __init__(self, setup: TextSetup, settings: EmbedSettings, trial: Sequence[Row]) -> None:
        self._device = devices.choose_device(settings.device)
        planned = ModelSource(**setup["model"]), model_files.ModelFiles(**setup["files"])
        text_config = model_files.text_config(model_files.open_config(*planned))
        dtype = devices.choose_dtype(settings.compute_dtype, self._device, text_config.hidden_size)
        self.reference = reference = ReferenceModel(setup, self._device, dtype)
        self._recipe, self._width = reference.recipe, setup["width"]
        self.loaded_at = time.time()

        record = devices.announce(self._device, dtype) | {"backend": "transformers"}
        if lacks_fla(reference.model):
            log.warning(
                "%s has linear attention, which is slow on a GPU without flash-linear-attention. "
                "Install tensorkiln's fla extra.",
                reference.source.name,
            )
        models = reference.language_models
        head = LanguageHead(models.rounded, self._recipe.top_logprobs) if models else None
        # A budget that was given is a limit, and a GPU's is all that its memory allows.
        may_grow = self._recipe.conversations and not settings.token_budget
        growth = CPU_GROWTH if may_grow and self._device.type == "cpu" else 1
        self._passes = Passes(reference.model, self._recipe, reference.pooling, head, growth)
        self._budget = settings.token_budget or default_budget(text_config, self._device, dtype)
        fastest = self._passes.fastest_path(settings.fast_path)
        sequences = [ids for ids in self.prepare(trial) if ids]
        verdict = choose_path(fastest, sequences, self._try, reference)
        self._path, self.record = verdict.path, record | asdict(verdict)
        if self._path == "packed" and settings.fast_path != "auto":
            self.record["path"] = settings.fast_path  # by the name that it was asked for

    def prepare(self, rows: Sequence[Row]) -> list[list[int]]:
        return self.reference.tokens(rows)

    def encode(self, prepared: list[list[int]], advance: Advance) -> Sequence[Stored]:
        tensors = self.states(prepared, advance)
        return when_ready(self._device, lambda: list(map(self._stored, tensors)))

    def states(self, prepared: list[list[int]], advance: Advance) -> list[Tensor]:
        """With whatever travels beside them. A GPU may still be filling these."""
        tensors = self._run(self._path, prepared, advance)
        if self._path == "packed" and self._device.type == "cpu":
            # A mask does not stop a NaN, so one prompt's spoils its neighbours in the pack.
            for number, states in enumerate(tensors):
                if states[:, 0].isnan().any():
                    [tensors[number]] = self._run("plain", [prepared[number]], lambda _: None)
        # These tensors are right, but for a model that is gone: better to stop than to go on.
        self.reference.require_planned()
        return tensors

    def check(self, row: Row, stored: Stored) -> Check | None:
        if self._path == "plain":
            return None
        tensor = beside_each(*stored.values()) if isinstance(stored, dict) else stored
        return self.reference.check(row, tensor, "Try --fast-path padded, or plain.")

    def _stored(self, states: Tensor) -> Stored:
        kept = self.reference.stored_part(states)
        if not self._recipe.text_embeds:
            return kept
        return {"states": kept[:, : self._width], "text_embeds": kept[0, self._width :]}

    def _try(self, path: str, sequences: list[list[int]]) -> list[Tensor]:
        others = filler(sequences, self._budget) if path == "packed" else []
        tensors = self._run(path, others + sequences, lambda _: None, trial=True)
        width = self._width if self._recipe.top_logprobs else None
        own = [states[:, :width] for states in tensors[len(others) :]]
        return list(when_ready(self._device, lambda: own))

    def _run(
        self, path: str, sequences: list[list[int]], advance: Advance, *, trial: bool = False
    ) -> list[Tensor]:
        """A GPU may still be filling these."""
        empty = torch.empty(0, self._width, dtype=self.reference.store_dtype)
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
        return [done[number] for number in range(len(sequences))]

    def _halve_budget(self, longest: int) -> None:
        if self._budget == 1:
            raise prompt_too_large(longest)
        self._budget //= 2
        log.warning("Out of memory. Going on with a budget of %s tokens.", f"{self._budget:,}")
