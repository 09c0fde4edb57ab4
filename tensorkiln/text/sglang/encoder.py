"""The text encoder whose forward passes run in SGLang.

The reference model stays on the CPU: the engine takes the GPUs' memory, and an encoder that is
split over several fits on none.
"""

import time
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor

from tensorkiln.compute import devices
from tensorkiln.compute.agreement import agreement
from tensorkiln.core.checks import Check, require_passed
from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.progress import Advance, log
from tensorkiln.core.wording import listing, some
from tensorkiln.store.format.rows import Row
from tensorkiln.text.forward.trial import Verdict, branch, control_error
from tensorkiln.text.model_files import ModelFiles
from tensorkiln.text.recipes.recipe import Recipe
from tensorkiln.text.reference import ReferenceModel
from tensorkiln.text.settings import EmbedSettings
from tensorkiln.text.setup import TextSetup
from tensorkiln.text.sglang.engine import EngineProcess
from tensorkiln.text.sglang.options import (
    CPU_ENVIRONMENT,
    engine_arguments,
    place,
    requests,
    require_servable,
    require_usual_weights,
)

# States leave the engine as lists of Python floats, at 32 bytes each.
_VALUES_A_REQUEST = 1 << 24
_REMEDY = "Use --backend transformers."
_MADE_UP = "(made up for the trial)"
_CPU = torch.device("cpu")

Named = tuple[str, list[int]]
"""A prompt's id and its tokens."""


class SglangEncoder:
    def __init__(self, setup: TextSetup, settings: EmbedSettings, trial: Sequence[Row]) -> None:
        config = ModelSource(**setup["model"]).json(setup["files"]["config"])
        require_servable(settings, Recipe(**setup["recipe"]), config)
        require_usual_weights(setup["model"]["name"], ModelFiles(**setup["files"]))
        self._width: int = setup["width"]
        self._budget = settings.token_budget or _VALUES_A_REQUEST // self._width
        self._engine = EngineProcess(settings.sglang_python)
        try:
            self._start(setup, settings, trial)
        except BaseException:
            self._engine.stop()
            raise

    def _start(self, setup: TextSetup, settings: EmbedSettings, trial: Sequence[Row]) -> None:
        found, _ = self._engine.ask("starting", "look", for_gpus=settings.device != "cpu")
        if not found["installed"]:
            raise InputError(
                f"--backend sglang: {self._engine.python} has no sglang. Install tensorkiln's "
                "sglang extra there, or name an interpreter that has sglang with --sglang-python."
            )
        placement = place(settings, found["gpus"])
        on_cpu = placement.device == "cpu"
        native = not on_cpu and settings.compute_dtype == "auto"
        dtype = torch.bfloat16 if native else devices.choose_dtype(settings.compute_dtype, _CPU)
        self._reference = reference = ReferenceModel(setup, _CPU, dtype)
        self._store_dtype = reference.store_dtype

        log.info("Starting SGLang.")
        most_tokens = max(self._budget, reference.recipe.max_length)
        arguments = engine_arguments(
            reference.folder, placement, devices.dtype_name(dtype), settings.tp_size, most_tokens
        )
        environment = CPU_ENVIRONMENT if on_cpu else {}
        about, _ = self._engine.ask(
            "starting", "start", arguments=arguments, environment=environment
        )
        reference.require_planned()
        self.loaded_at = time.time()
        self._verdict = self._prove(trial)
        backend = {"backend": "sglang", "tp_size": settings.tp_size, **about}
        self.record = devices.describe(_CPU, dtype) | backend | asdict(self._verdict)

    def prepare(self, rows: Sequence[Row]) -> list[Named]:
        return list(zip([row.id for row in rows], self._reference.tokens(rows), strict=True))

    def encode(self, prepared: list[Named], advance: Advance) -> list[Tensor]:
        tensors = self._run(prepared, advance)
        self._reference.require_planned()
        return [self._reference.stored_part(states) for states in tensors]

    def check(self, row: Row, tensor: Tensor) -> Check | None:
        return self._reference.check(row, tensor, _REMEDY)

    def _prove(self, trial: Sequence[Row]) -> Verdict:
        """The engine was asked for by name, so a failed trial stops the run."""
        named = sorted((one for one in self.prepare(trial) if one[1]), key=lambda one: len(one[1]))
        if not named or len(set(named[-1][1])) < 2:
            named.append((_MADE_UP, [1, 2, 3, 4]))  # the control needs a context to spoil
        control = control_error(named[-1][1], self._reference.exact)
        named.append((_MADE_UP, branch([ids for _, ids in named])))
        checks, limit = [], 0.0
        for (id, ids), states in zip(named, self._run(named, lambda _: None), strict=True):
            expected = self._reference.expected(ids)
            if not expected.is_finite():
                raise KilnError(
                    f"NaN or infinity in the plain forward pass of {id!r}. Check the model's "
                    "weights; with float16 as --compute-dtype, use bfloat16."
                )
            checks.append(agreement(id, states, expected))
            limit = max(limit, expected.widest_limit())
        worst = max(checks, key=lambda check: (check.figure or 0.0) / (check.limit or limit))
        blind = "a wrong context is within the limit too. --compute-dtype float32 has a tighter one"
        caught = Check("catches_wrong_control", control > limit, blind, control, limit)
        require_passed(f"SGLang failed its trial on this model. {_REMEDY}", [worst, caught])
        return Verdict("sglang", worst.limit or limit, worst.figure, control)

    def _run(self, named: list[Named], advance: Advance) -> list[Tensor]:
        done: dict[int, Tensor] = {}
        for numbers in requests([len(ids) for _, ids in named], self._budget):
            done.update(zip(numbers, self._request([named[n] for n in numbers]), strict=True))
            advance(len(numbers))
        advance(len(named) - len(done))
        empty = torch.empty(0, self._width, dtype=self._store_dtype)
        return [done.get(number, empty) for number in range(len(named))]

    def _request(self, named: list[Named]) -> Sequence[Tensor]:
        lengths = [len(ids) for _, ids in named]
        doing = f"encoding {some(id for id, _ in named)}"
        answer, values = self._engine.ask(doing, "encode", sequences=[ids for _, ids in named])
        if len(answer["rows"]) != len(named):
            raise KilnError(
                f"SGLang answered {len(answer['rows'])} of {len(named)} prompts. {_REMEDY}"
            )
        wrong = [
            f"{id!r}: {count:,} rows for {len(ids):,} tokens"
            for (id, ids), count in zip(named, answer["rows"], strict=True)
            if count != len(ids)
        ]
        if wrong:
            headline = f"SGLang did not give one row for each token. {_REMEDY}"
            raise KilnError(listing(headline, wrong))
        states = torch.tensor(np.frombuffer(values, np.float32), dtype=self._store_dtype)
        if len(states) != sum(lengths) * self._width:
            raise KilnError(f"SGLang's rows are not {self._width:,} wide. {_REMEDY}")
        return list(states.view(-1, self._width).split(lengths))
