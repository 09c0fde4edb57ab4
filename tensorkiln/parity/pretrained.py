"""A causal or prefix language model from transformers, as a `Decoder`."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from tensorkiln.core.errors import InputError
from tensorkiln.core.wording import first_line
from tensorkiln.parity.decoder import CacheLayer

# Shares of the largest logit: about four times the worst rounding measured in right models.
_RELATIVE_TOLERANCE = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
DEFAULT_PROMPT = "Once upon a time"


class PretrainedDecoder:
    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        self._model, self._tokenizer = model.eval(), tokenizer
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_argument = next((n for n in _CACHE_ARGUMENTS if n in self._arguments), "")
        if not self._cache_argument or model.config.is_encoder_decoder or not model.can_generate():
            raise self._has_no_cache()
        config = model.config.get_text_config(decoder=True)
        eos = model.generation_config.eos_token_id
        self.vocabulary_size: int = config.vocab_size
        limit = getattr(config, "max_position_embeddings", None) or 0
        self.context_limit: int | None = limit if limit > 0 else None
        self.eos_ids: Collection[int] = [eos] if isinstance(eos, int) else eos or []
        self.has_prefix = bool(getattr(config, "prefix_lm", False))

    def full(self, ids: list[int], prefix: int) -> Tensor:
        logits: Tensor = self._forward(**self._inputs(ids, prefix), use_cache=False).logits
        return logits[0].float()

    def step(
        self, ids: list[int], cache: Any, prefix: int, *, at_position_zero: bool = False
    ) -> tuple[Tensor, Any]:
        inputs = self._inputs(ids, prefix if cache is None else 0)
        if at_position_zero and "position_ids" in self._arguments:
            inputs["position_ids"] = torch.zeros_like(inputs["input_ids"])
        output = self._forward(**inputs, **{self._cache_argument: cache}, use_cache=True)
        cache = getattr(output, self._cache_argument, None)
        if not isinstance(cache, Cache):
            raise self._has_no_cache()
        return output.logits[0].float(), cache

    def layers(self, cache: Any) -> list[CacheLayer]:
        layers = []
        for layer in getattr(cache, "self_attention_cache", cache).layers:
            tensors = {}
            for name in ("keys", "values", "conv_states", "recurrent_states"):
                held = getattr(layer, name, None)
                for index, tensor in held.items() if isinstance(held, dict) else [(0, held)]:
                    if tensor is not None:
                        tensors[f"{name}_{index}" if index else name] = tensor
            # The token being decoded takes the last place of a window.
            window = getattr(layer, "sliding_window", None)
            layers.append(CacheLayer(tensors, window - 1 if window else None))
        return layers

    def tolerance(self, logit_scale: float) -> float:
        return _RELATIVE_TOLERANCE[self._model.dtype] * logit_scale

    def encode(self, prompt: str | None) -> list[int]:
        if self._tokenizer is not None:
            return list(self._tokenizer.encode(DEFAULT_PROMPT if prompt is None else prompt))
        if prompt is not None:
            raise InputError("--prompt: this model has no tokenizer. Leave the prompt out.")
        return [self.vocabulary_size // 2]

    def tokens(self, ids: list[int]) -> list[str]:
        names = self._tokenizer.convert_ids_to_tokens(ids) if self._tokenizer else [None] * len(ids)
        return [name or f"<{token}>" for name, token in zip(names, ids, strict=True)]

    def _forward(self, **inputs: Any) -> Any:
        try:
            return self._model(**inputs)
        except Exception as error:  # the model's own code, which can raise anything
            raise InputError(
                f"{type(self._model).__name__} fails in transformers ({type(error).__name__}: "
                f"{first_line(error)}). Check its config.json."
            ) from error

    def _inputs(self, ids: list[int], prefix: int) -> dict[str, Tensor]:
        inputs = {"input_ids": torch.tensor([ids])}
        if prefix:
            inputs["token_type_ids"] = (torch.arange(len(ids)) < prefix).long()[None]
        return inputs

    def _has_no_cache(self) -> InputError:
        return InputError(
            f"{type(self._model).__name__} is not a causal or prefix language model that decodes "
            "with a transformers Cache, so there is no parity to check."
        )
