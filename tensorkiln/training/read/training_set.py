"""`TrainingSet`: one version of a training set, for a trainer."""

import torch

from tensorkiln.training.read.loader import Loader, LoaderOptions
from tensorkiln.training.read.samples import Samples


class TrainingSet(Samples):
    """Tensors by id. It needs no write access, and never moves to a newer version by itself.

    `version` is a version's name or a tag; the default is the current one. With `verify=False`,
    tensors are not held against their checksums. What is read from a bucket is kept in
    `local_dir`, up to `local_bytes`.
    """

    def loader(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 0,
        caption_dropout: float = 0.0,
        shuffle: bool = True,
        sample_latents: bool = True,
        drop_last: bool = False,
        device: str | torch.device | None = None,
    ) -> Loader:
        """Batches of one bucket each, for one rank. Each pass over it is an epoch."""
        options = LoaderOptions(seed, float(caption_dropout), shuffle, sample_latents, drop_last)
        return Loader(self, batch_size, options, rank, world_size, num_workers, device)
