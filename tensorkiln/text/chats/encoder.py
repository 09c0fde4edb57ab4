"""The text encoder for conversations, whose rows have more tensors than their states."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tensorkiln.compute.queued import when_ready
from tensorkiln.core.checks import Check, require_passed
from tensorkiln.core.progress import Advance
from tensorkiln.store.format.rows import Row
from tensorkiln.text.chats.predictions import check_predictions
from tensorkiln.text.chats.tokens import Chat
from tensorkiln.text.encoder import TextEncoder
from tensorkiln.text.forward.head import predictions
from tensorkiln.text.settings import EmbedSettings
from tensorkiln.text.setup import TextSetup

Tensors = dict[str, Tensor]
_TRIAL_TOKENS = 64


class ChatEncoder:
    def __init__(self, setup: TextSetup, settings: EmbedSettings, trial: Sequence[Row]) -> None:
        self._text, self._width = TextEncoder(setup, settings, trial), setup["width"]
        self._reference = self._text.reference
        self.record, self.loaded_at = self._text.record, self._text.loaded_at
        if self._reference.language_models:
            [chat] = self.prepare(trial[:1])
            [tensors] = self.encode([chat._replace(ids=chat.ids[:_TRIAL_TOKENS])], lambda _: None)
            failed = f"--top-logprobs does not work with {self._reference.source.name}. Drop it:"
            require_passed(failed, self._check_predictions(trial[0], tensors))

    def prepare(self, rows: Sequence[Row]) -> list[Chat]:
        return self._reference.chats(rows)

    def encode(self, prepared: list[Chat], advance: Advance) -> Sequence[Tensors]:
        states = self._text.states([chat.ids for chat in prepared], advance)
        device = self._reference.model.device
        return when_ready(device, lambda: list(map(self._stored, prepared, states)))

    def check(self, row: Row, tensors: Tensors) -> Check | None:
        check = self._text.check(row, tensors["states"])
        if check is None or not check.passed:
            return check
        for other in self._check_predictions(row, tensors):
            if not other.passed:
                return replace(other, detail=f"{other.detail}. Try --fast-path padded, or plain.")
        return check

    def _check_predictions(self, row: Row, tensors: Tensors) -> list[Check]:
        models = self._reference.language_models
        return [check_predictions(row.id, tensors, *models)] if models else []

    def _stored(self, chat: Chat, states: Tensor) -> Tensors:
        tensors = {
            "states": states[:, : self._width],
            "token_ids": torch.tensor(chat.ids),
            "assistant_mask": torch.from_numpy(chat.assistant_mask),
        }
        if self._reference.language_models:
            tensors |= predictions(states[:, self._width :])
        return tensors
