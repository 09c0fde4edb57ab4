"""Distil a language model's predictions into a small head on its middle layers, from a cache alone.

    tensorkiln embed --model HuggingFaceTB/SmolLM2-135M-Instruct --prompts chats.jsonl \\
        --out cache --layer 2 15 29 --top-logprobs 20
    python examples/train_head.py cache

The head learns the model's distribution of each token that the assistant wrote. Without
--top-logprobs it learns the tokens themselves. A fifth of the conversations is held out.
"""

import argparse
import random

import torch
from torch import nn
from torch.utils.data import DataLoader

from tensorkiln import Cache, LengthSampler


def examples_of(batch):
    """Row t predicts token t + 1, so it counts where that token is the assistant's."""
    counts = batch["assistant_mask"][:, 1:]
    states = batch["states"][:, :-1][counts].float()
    if "top_logprobs" not in batch:
        tokens = batch["token_ids"][:, 1:][counts, None]
        return states, tokens, torch.ones(tokens.shape)
    shares = batch["top_logprobs"][:, :-1][counts].softmax(-1)
    return states, batch["top_token_ids"][:, :-1][counts], shares


def mean_loss(head, loader, vocabulary, optimizer=None):
    total = count = 0
    for states, tokens, shares in map(examples_of, loader):
        with torch.set_grad_enabled(optimizer is not None):
            logprobs = head(states).log_softmax(-1)
            loss = -(shares * logprobs.gather(-1, torch.searchsorted(vocabulary, tokens))).sum()
        if optimizer:
            optimizer.zero_grad()
            (loss / len(states)).backward()
            optimizer.step()
        total, count = total + loss.item(), count + len(states)
    return total / count


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args(arguments)

    cache = Cache(options.cache)
    ids = [id for id in cache if cache.info(id).get("assistant_tokens")]
    if len(ids) < 5:
        raise SystemExit("Give a cache with at least five conversations that the assistant is in.")
    random.Random(0).shuffle(ids)
    samplers = [
        LengthSampler(cache, 8, ids=part) for part in (ids[len(ids) // 5 :], ids[: len(ids) // 5])
    ]
    # The sampler gives lists of ids, so the dataset has only to hand each id on.
    train, held_out = (
        DataLoader(
            {id: id for id in ids},
            batch_sampler=sampler,
            collate_fn=cache.collate,
            num_workers=options.workers,
        )
        for sampler in samplers
    )

    # As in a draft model, the head's vocabulary is only those tokens that it will meet.
    met = [examples_of(batch)[1].unique() for loader in (train, held_out) for batch in loader]
    vocabulary, width = torch.cat(met).unique(), cache.get(ids[0]).shape[-1]
    torch.manual_seed(0)
    head = nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 128), nn.GELU(), nn.Linear(128, len(vocabulary))
    )
    optimizer = torch.optim.AdamW(head.parameters(), lr=0.002)
    print(f"before: held-out loss {mean_loss(head, held_out, vocabulary):.3f}")
    for epoch in range(options.epochs):
        samplers[0].set_epoch(epoch)
        loss = mean_loss(head, train, vocabulary, optimizer)
        unseen = mean_loss(head, held_out, vocabulary)
        print(f"epoch {epoch}: loss {loss:.3f}, held-out loss {unseen:.3f}")


if __name__ == "__main__":
    main()
