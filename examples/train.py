"""A short training loop that reads two caches of the same prompts, each pinned to its version.

    tensorkiln embed --model A --prompts prompts.jsonl --out caches/a
    tensorkiln embed --model B --prompts prompts.jsonl --out caches/b
    tensorkiln cache tag caches/a run-1
    tensorkiln cache tag caches/b run-1
    torchrun --nproc-per-node 2 examples/train.py caches/a caches/b --version run-1

It learns to predict one encoder's mean state from the other's, on the CPU.
"""

import argparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from tensorkiln import Cache, LengthSampler


class Batches(Dataset):
    """The sampler's list of ids -> a padded batch and its mask from each cache."""

    def __init__(self, caches):
        self.caches, self.epoch = caches, 0

    def __getitem__(self, ids):
        # With the same seed, both caches drop the same captions.
        return [cache.batch(ids, dropout=0.1, seed=self.epoch) for cache in self.caches]


def mean_state(states, mask):
    if states.ndim == 2:  # a pooled recipe
        return states.float()
    return states.float().sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caches", nargs=2)
    parser.add_argument("--version", required=True, help="a tag that both caches have")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()

    dist.init_process_group("gloo")
    source, target = (Cache(path, version=options.version) for path in options.caches)
    if list(source) != list(target):
        raise SystemExit("The two caches do not hold the same ids.")
    batches, sampler = Batches([source, target]), LengthSampler(source, batch_size=8, seed=0)
    loader = DataLoader(batches, sampler=sampler, batch_size=None, num_workers=1)

    torch.manual_seed(0)
    widths = source.get("").shape[-1], target.get("").shape[-1]
    model = DistributedDataParallel(torch.nn.Linear(*widths))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        batches.epoch, total = epoch, torch.zeros(())
        for given, wanted in loader:
            loss = torch.nn.functional.mse_loss(model(mean_state(*given)), mean_state(*wanted))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            mean = total / len(sampler) / dist.get_world_size()
            print(f"epoch {epoch}: {len(sampler)} steps, loss {mean:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
