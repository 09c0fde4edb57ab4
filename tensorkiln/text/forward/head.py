"""From last hidden states to the likeliest next tokens, a few rows at a time."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tensorkiln.compute.lanes import stop_if_abandoned
from tensorkiln.compute.products import with_fast_products

_CPU_ROWS, _GPU_ROWS = 128, 512


class LanguageHead:
    """The language model with its layers cut out.

    So its own code still scales or caps the logits, as Gemma's, Cohere's and Granite's do.
    """

    @torch.inference_mode()
    def __init__(self, model: PreTrainedModel, count: int) -> None:
        self._model, self._count = with_fast_products(model), count
        self._rows = _CPU_ROWS if model.device.type == "cpu" else _GPU_ROWS
        outputs: dict[nn.Module, Any] = {}
        bodies = {self._model.base_model, self._model.get_decoder()} - {self._model}
        with ExitStack() as hooks:
            for body in bodies:
                hook = body.register_forward_hook(lambda own, _, out: outputs.setdefault(own, out))
                hooks.enter_context(hook)
            self._model(torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False)
        for body, output in outputs.items():
            body.forward = partial(_as_output, output)

    @torch.inference_mode()
    def __call__(self, states: Tensor, dtype: torch.dtype) -> Tensor:
        """Each row's predictions as bits of `dtype`, so that they can travel beside its state."""
        found = []
        for rows in states.split(self._rows):
            stop_if_abandoned()
            logits = self._model(inputs_embeds=rows[None], use_cache=False).logits[0]
            values, ids = logits.log_softmax(-1, dtype=torch.float32).topk(self._count)
            found.append(torch.cat([values.view(torch.int32), ids.int()], dim=-1))
        return torch.cat(found).view(dtype)


def predictions(bits: Tensor) -> dict[str, Tensor]:
    """What a `Head` gave, as the tensors that are stored."""
    values, ids = bits.clone(memory_format=torch.contiguous_format).view(torch.int32).chunk(2, -1)
    return {"top_logprobs": values.view(torch.float32), "top_token_ids": ids.long()}


def _as_output(example: Any, *_: object, inputs_embeds: Tensor, **__: object) -> Any:
    return replace(example, last_hidden_state=inputs_embeds)
