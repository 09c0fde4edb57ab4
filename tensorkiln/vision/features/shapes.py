"""The shape of an encoder's output, found without its weights."""

import math
from functools import lru_cache
from threading import Lock

from PIL import Image

from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.wording import first_line
from tensorkiln.media.errors import UnreadableError
from tensorkiln.store.format.rows import Setup
from tensorkiln.vision.features.tower import Processor, Tensors, blank_model, forward, tower_of

_TRIED_SIZES = ((512, 512), (1100, 300), (160, 480))


class Shapes:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._tower = setup, tower_of(blank_model(setup))
        self._processor, self._lock = Processor(setup), Lock()
        self._known: dict[object, tuple[list[int], int]] = {}
        self.for_picture = lru_cache(maxsize=1 << 16)(self._for_picture)

    def in_general(self) -> tuple[list[int | str], int | None]:
        """A name for each size that differs between pictures, and the tokens unless they do."""
        try:
            found = [self.for_picture(*size) for size in _TRIED_SIZES]
        except UnreadableError as error:
            raise InputError(
                f"{self._setup['model']['name']} cannot be used, since for a picture of an "
                f"ordinary size {error}. Check its config and its processor's."
            ) from error
        shape, tokens = found[0]
        if all(one == found[0] for one in found):
            return [*shape], tokens
        axes = enumerate(zip(*(shape for shape, _ in found), strict=True))
        return [sizes[0] if len(set(sizes)) == 1 else f"axis{at}" for at, sizes in axes], None

    def _for_picture(self, width: int, height: int) -> tuple[list[int], int]:
        try:
            inputs = self._processor(Image.new("RGB", (width, height)))
            key = tuple(one.shape for one in inputs.values())
            with self._lock:
                if key not in self._known:
                    self._known[key] = self._measure(inputs)
            return self._known[key]
        except KilnError:
            raise
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            raise UnreadableError(f"the model fails on it ({first_line(error)})") from error

    def _measure(self, inputs: Tensors) -> tuple[list[int], int]:
        """A pooled row counts the tokens that made it, as those are its cost."""
        try:
            return self._forward(inputs)
        except RuntimeError as error:
            if "meta" not in str(error).lower():
                raise
        # This model reads values as it goes, so it runs on zeros.
        self._tower.to_empty(device="cpu").requires_grad_(False)
        for tensor in (*self._tower.parameters(), *self._tower.buffers()):
            tensor.zero_()
        return self._forward(inputs)

    def _forward(self, inputs: Tensors) -> tuple[list[int], int]:
        device = next(self._tower.parameters()).device
        batch = {name: one[None].to(device) for name, one in inputs.items()}
        shape = states = list(forward(self._tower, batch, self._setup).shape[1:])
        if self._setup["output"] == "pooled":
            hidden = {**self._setup, "output": "hidden"}
            states = list(forward(self._tower, batch, hidden).shape[1:])
        return shape, states[0] if len(states) == 2 else math.prod(states[1:])
