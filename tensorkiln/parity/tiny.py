"""A decoder small enough to read in one sitting, with its KV cache written by hand.

It learns four sentences: `<bos>`, A or B, C or D, then X after A or Y after B, and `<eos>`.
To choose between X and Y it must look two tokens back, so a wrong cache shows.
"""

import math
from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.nn import functional

from tensorkiln.core.errors import InputError
from tensorkiln.core.wording import some
from tensorkiln.parity.decoder import CacheLayer

TOKENS = ["<bos>", "A", "B", "C", "D", "X", "Y", "<eos>"]
SENTENCES = ["<bos> A C X <eos>", "<bos> A D X <eos>", "<bos> B C Y <eos>", "<bos> B D Y <eos>"]
LAYERS, HEADS, WIDTH, CONTEXT = 2, 2, 4, 4
HEAD_WIDTH = WIDTH // HEADS

KeysValues = tuple[Tensor, Tensor]
"""What one layer remembers: two tensors of [batch, heads, positions so far, head width]."""
Cache = list[KeysValues]


class TinyBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH)
        self.attention_out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, past: KeysValues | None) -> tuple[Tensor, KeysValues]:
        batch, new, _ = x.shape
        projected = self.query_key_value(self.attention_norm(x))
        queries, keys, values = (
            part.view(batch, new, HEADS, HEAD_WIDTH).transpose(1, 2)
            for part in projected.chunk(3, dim=-1)
        )
        # This is the whole trick. No token sees a later one, so the keys and values of earlier
        # tokens never change: keep them, and compute only those of the new tokens.
        if past is not None:
            keys = torch.cat([past[0], keys], dim=2)
            values = torch.cat([past[1], values], dim=2)

        # New token i stands at position `old + i`, and sees the positions up to its own.
        old = keys.shape[2] - new
        visible = torch.ones(new, old + new, dtype=torch.bool).tril(diagonal=old)
        scores = queries @ keys.transpose(2, 3) / math.sqrt(HEAD_WIDTH)
        attended = scores.masked_fill(~visible, -math.inf).softmax(dim=-1) @ values

        x = x + self.attention_out(attended.transpose(1, 2).reshape(batch, new, WIDTH))
        return x + self.mlp(x), (keys, values)


class TinyDecoder(nn.Module):
    vocabulary_size = len(TOKENS)
    context_limit: int | None = CONTEXT
    eos_ids: Collection[int] = (TOKENS.index("<eos>"),)
    has_prefix = False

    def __init__(self) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(len(TOKENS), WIDTH)
        self.position_embedding = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(TinyBlock() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(TOKENS)))

    def forward(
        self, ids: Tensor, cache: Cache | None = None, *, at_position_zero: bool = False
    ) -> tuple[Tensor, Cache]:
        # New tokens continue where the cache ends. Forgetting that is the classic mistake.
        old = cache[0][0].shape[2] if cache else 0
        positions = torch.arange(old, old + ids.shape[1])
        if at_position_zero:
            positions = torch.zeros_like(positions)
        x = self.token_embedding(ids) + self.position_embedding(positions)
        longer_cache = []
        for layer, block in enumerate(self.blocks):
            x, keys_values = block(x, cache[layer] if cache else None)
            longer_cache.append(keys_values)
        return self.head(x), longer_cache

    # The rest makes it a `Decoder`, for the same checks as any model from transformers.

    def full(self, ids: list[int], prefix: int) -> Tensor:
        return self.forward(torch.tensor([ids]))[0][0]

    def step(
        self, ids: list[int], cache: Cache | None, prefix: int, *, at_position_zero: bool = False
    ) -> tuple[Tensor, Cache]:
        logits, cache = self.forward(torch.tensor([ids]), cache, at_position_zero=at_position_zero)
        return logits[0], cache

    def layers(self, cache: Cache) -> list[CacheLayer]:
        return [CacheLayer({"keys": keys, "values": values}) for keys, values in cache]

    def tolerance(self, logit_scale: float) -> float:
        return 1e-5

    def encode(self, prompt: str | None) -> list[int]:
        words = ["<bos>"] if prompt is None else prompt.split()
        if unknown := [word for word in words if word not in TOKENS]:
            raise InputError(
                f"--prompt: the tiny decoder has no token {some(unknown)}. "
                f"Use these, with spaces between them: {' '.join(TOKENS)}"
            )
        return [TOKENS.index(word) for word in words]

    def tokens(self, ids: list[int]) -> list[str]:
        return [TOKENS[token] for token in ids]


def train() -> tuple[TinyDecoder, float]:
    """The trained decoder, and its loss over the whole language: ln(2)/2 = 0.347 at best."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = TinyDecoder()
    sentences = torch.tensor([model.encode(sentence) for sentence in SENTENCES])

    def loss() -> Tensor:
        logits, _ = model(sentences[:, :-1])
        return functional.cross_entropy(logits.flatten(0, 1), sentences[:, 1:].flatten())

    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(300):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return model, loss().item()
