"""The recorder that users hold."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch

from tensorkiln.core.errors import InputError, explained_os_errors
from tensorkiln.core.files.paths import local_path, require_writable
from tensorkiln.probes.recorder import folder as files
from tensorkiln.probes.recorder import options as given
from tensorkiln.probes.recorder.options import Output, RecorderOptions
from tensorkiln.probes.recorder.recording import Recording
from tensorkiln.probes.recorder.tokens import TokenChoice, checked_coords, checked_grid


class Recorder:
    """Saves what some modules return, one file a prompt, for `tensorkiln probe --recorded`.

    Args:
        folder: Where the snapshots go. Several processes may share it.
        layers: The modules to record, by the names that the dataset will have for them.
        output: Which part of a module's result to keep: an index, a key or a function of the
            result, or a dictionary of those by layer. Default: its only tensor.
        batch_index: The row of the batch to keep. Default: a batch above one is refused.
        call: Which of a module's calls in one step to keep, from 0. "each" makes every call a
            step. Default: a second call is refused.
        steps: The steps to keep. Default: all.
        grid: The tokens' frames, height and width, which give their coordinates.
        max_tokens: Keep at most so many tokens, evenly spread.
        last_tokens: Keep only so many tokens, from the end.
        variant: Stored in every item as `model_variant`.
        overwrite: Whether a prompt may replace a different snapshot with its id.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        layers: Mapping[str, torch.nn.Module],
        *,
        output: Output | Mapping[str, Output] = None,
        batch_index: int | None = None,
        call: int | Literal["each"] | None = None,
        steps: Iterable[int] | None = None,
        grid: Sequence[int] | None = None,
        max_tokens: int | None = None,
        last_tokens: int | None = None,
        variant: str = "",
        overwrite: bool = False,
    ) -> None:
        self._modules = given.named_modules(layers)
        self._options = RecorderOptions(
            given.outputs_by_layer(output, list(self._modules)),
            given.optional_number("batch_index", batch_index),
            given.chosen_call(call),
            given.chosen_steps(steps),
            given.optional_number("max_tokens", max_tokens, 1),
            given.optional_number("last_tokens", last_tokens, 1),
            given.text("variant", variant),
        )
        self._grid = None if grid is None else checked_grid(grid, self._options.max_tokens)
        self._folder, self._overwrite = local_path(folder).absolute(), overwrite
        self._recording: Recording | None = None
        self._hooks = {name: self._hook(name) for name in self._modules}
        with explained_os_errors():
            require_writable(self._folder)
            self._folder.mkdir(parents=True, exist_ok=True)
            if not overwrite:
                files.require_same_options(self._folder, self._options.described())

    def done(self) -> set[int]:
        """The ids of the prompts that are in the folder now, whichever process saved them."""
        with explained_os_errors():
            return set(files.saved_prompts(self._folder))

    @contextmanager
    def prompt(
        self,
        prompt_id: int,
        text: str = "",
        *,
        seed: int = 0,
        grid: Sequence[int] | None = None,
        coords: Any = None,
    ) -> Iterator[None]:
        """Record the calls in this block, from chunk 0 and step 0, and save them if it ends well.

        `seed` is only stored. `grid`, or `coords` of shape `[tokens, 3]`, replace the recorder's
        grid for this prompt.
        """
        if self._recording:
            raise InputError("A prompt is being recorded already. End its `with` block first.")
        prompt_id = given.whole_number("The prompt's id", prompt_id)
        about = {
            "prompt_id": prompt_id,
            "prompt": given.text("The prompt's text", text),
            "seed": given.whole_number("seed", seed, None),
            "options": self._options.described(),
        }
        tokens, path = self._tokens(grid, coords), files.snapshot_path(self._folder, prompt_id)
        if not self._overwrite:
            with explained_os_errors():
                files.require_same_text(path, text)
        self._recording = recording = Recording(str(path), self._options, tokens)
        try:
            with ExitStack() as hooks:
                for name, module in self._modules.items():
                    hooks.callback(module.register_forward_hook(self._hooks[name]).remove)
                yield
        finally:
            self._recording = None
        with explained_os_errors():
            files.save(path, about, recording.finished(), overwrite=self._overwrite)

    def at(
        self, *, chunk: int = 0, step: int = 0, timestep: float | torch.Tensor | None = None
    ) -> None:
        """The calls that follow belong to this chunk and step."""
        recording = self._current("at")
        recording.chunk = given.whole_number("chunk", chunk)
        recording.step = given.whole_number("step", step)
        recording.paused = False
        if timestep is not None:
            recording.add_timestep(timestep)

    def pause(self) -> None:
        """Leave out the calls that follow, until the next `at`."""
        self._current("pause").paused = True

    def on_step_end(
        self, pipeline: Any, step: int, timestep: float | torch.Tensor, tensors: dict[str, Any]
    ) -> dict[str, Any]:
        """A diffusers pipeline's `callback_on_step_end`: stores the timestep, and moves on."""
        recording = self._current("on_step_end")
        if recording.paused:
            return tensors
        if self._options.call == "each":
            raise recording.refusal('on_step_end and call="each" both count steps. Drop one')
        if step != recording.step:
            raise recording.refusal(
                f"the pipeline ended step {step}, but the recorder is at step {recording.step}. "
                "Call recorder.at(chunk=N) before each run of its loop"
            )
        recording.add_timestep(timestep)
        recording.step += 1
        return tensors

    def _current(self, method: str) -> Recording:
        if not self._recording:
            raise InputError(f"Call recorder.{method}() inside `with recorder.prompt(...)`.")
        return self._recording

    def _tokens(self, grid: Sequence[int] | None, coords: Any) -> TokenChoice:
        if coords is None:
            own = self._grid if grid is None else checked_grid(grid, self._options.max_tokens)
            return TokenChoice(self._options, own, None)
        if grid is not None:
            raise InputError("Give a prompt either grid or coords, not both.")
        return TokenChoice(self._options, None, checked_coords(coords))

    def _hook(self, layer: str) -> Callable[..., None]:
        def record(result: Any) -> None:
            if self._recording:  # a compiled model goes on calling a hook that was removed
                self._recording.add(layer, result)

        def hook(_module: torch.nn.Module, _arguments: Any, result: Any) -> None:
            # Only while compiling, since `disable` imports the compiler, which takes seconds.
            (torch.compiler.disable(record) if torch.compiler.is_compiling() else record)(result)

        return hook
