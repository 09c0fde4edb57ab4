"""One prompt's records, from its first call until they are written."""

import itertools
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorkiln.core.errors import InputError
from tensorkiln.probes.recorder.copies import Copy, to_host
from tensorkiln.probes.recorder.options import RecorderOptions
from tensorkiln.probes.recorder.outputs import matrix_of
from tensorkiln.probes.recorder.tokens import TokenChoice
from tensorkiln.probes.snapshots.recorded import Recorded
from tensorkiln.probes.snapshots.snapshot import Place


class _Form(NamedTuple):
    """What all the records of one layer must share."""

    tokens: int
    width: int
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} [{self.tokens}, {self.width}]"


class Recording:
    def __init__(self, name: str, options: RecorderOptions, tokens: TokenChoice) -> None:
        self._name, self._options, self._tokens = name, options, tokens
        self.chunk, self.step, self.paused = 0, 0, False
        self._calls: Counter[Place] = Counter()
        self._records: dict[Place, Copy] = {}
        self._forms: dict[str, _Form] = {}
        self._timesteps: dict[tuple[int, int], list[Copy]] = {}
        self._problem: str | None = None

    def refusal(self, problem: str) -> InputError:
        """Also remembered, so that a script that catches it cannot save a part of the prompt."""
        self._problem = self._problem or problem
        return InputError(f"{self._name} was not saved: {problem}.")

    def add_timestep(self, timestep: Any) -> None:
        """Kept as a tensor until the end, since reading one from a GPU would wait for it."""
        if not isinstance(timestep, torch.Tensor):
            try:
                timestep = torch.tensor(float(timestep), dtype=torch.float64, device="cpu")
            except (TypeError, ValueError):
                raise self.refusal(f"the timestep is {timestep!r}. Give a number") from None
        self._timesteps.setdefault((self.chunk, self.step), []).append(to_host(timestep))

    def add(self, layer: str, result: Any) -> None:
        if self.paused:
            return
        options, place = self._options, Place(layer, self.chunk, self.step)
        earlier_calls = self._calls[place]
        self._calls[place] += 1
        if options.call == "each":
            place = place._replace(step=place.step + earlier_calls)
        elif options.call not in (None, earlier_calls):
            return
        if options.steps and place.step not in options.steps:
            return
        if place in self._records:
            raise self.refusal(
                f"{place} was called twice. Call recorder.at() before each step. Under guidance, "
                'give the recorder call=0 or call=1 for the call to keep; call="each" makes every '
                "call a step"
            )
        try:
            matrix = matrix_of(result, options.outputs[layer], options.batch_index)
            kept = self._tokens.take(matrix)
        except InputError as error:
            raise self.refusal(f"{place} {error}") from None
        form = _Form(len(kept if options.last_tokens else matrix), kept.shape[1], kept.dtype)
        if form != (first := self._forms.setdefault(layer, form)):
            raise self.refusal(
                f"{place} gave {form} after {first}, and a layer's steps must agree. For a "
                "sequence that grows, give the recorder last_tokens=1. Otherwise call "
                "recorder.pause() before the calls that differ"
            )
        self._records[place] = to_host(kept)

    def finished(self) -> Recorded:
        if self._problem:
            raise self.refusal(self._problem)
        layers = list(self._options.outputs)
        chunks = sorted({place.chunk for place in self._records}) or [0]
        steps = self._options.steps or sorted({place.step for place in self._records}) or [0]
        moments = list(itertools.product(chunks, steps))
        for place in (Place(layer, *moment) for layer in layers for moment in moments):
            if place not in self._records:
                raise self.refusal(self._why_missing(place))
        coords = self._tokens.coords()
        return Recorded(
            chunks,
            steps,
            records={one: [self._records[Place(one, *m)][0] for m in moments] for one in layers},
            positions={
                one: torch.from_numpy(self._tokens.positions(self._forms[one].tokens))
                for one in layers
            },
            timesteps=self._timestep_table(chunks, steps),
            coords=None if coords is None else torch.from_numpy(coords),
        )

    def _why_missing(self, place: Place) -> str:
        if calls := self._calls[place]:
            return f"{place} has no call {self._options.call}, only {calls} from 0. Lower call"
        if not any(called.layer == place.layer for called in self._calls):
            return (
                f"layer {place.layer} was never called. Run the model inside the `with` block, and "
                "give a module that it calls. A compiled model must first run inside a prompt"
            )
        return (
            f"{place} has no record, and every layer needs one at every chunk and step. Give the "
            "recorder steps=[...] with those that they all have"
        )

    def _timestep_table(self, chunks: list[int], steps: list[int]) -> torch.Tensor | None:
        moments = list(itertools.product(chunks, steps))
        if self._timesteps.keys().isdisjoint(moments):
            return None
        table = []
        for chunk, step in moments:
            given = self._timesteps.get((chunk, step), [])
            values = sorted({one for copy in given for one in copy[0].float().flatten().tolist()})
            if len(values) != 1 or not np.isfinite(values[0]):
                raise self.refusal(
                    f"chunk {chunk}, step {step} has the timesteps {values[:4]}. Give one finite "
                    "timestep at every step, or none at all"
                )
            table += values
        return torch.from_numpy(np.array(table, np.float32).reshape(len(chunks), len(steps)))
