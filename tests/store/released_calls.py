"""Every call of the first release's `Cache` and `LengthSampler`, so that answers can be kept."""

import hashlib
import pickle

from tensorkiln import LengthSampler


def digest(tensor):
    values = hashlib.sha256(tensor.float().numpy().tobytes()).hexdigest()[:12]
    return f"{tensor.dtype} {list(tensor.shape)} {values}"


def answers(cache):
    ids = list(cache)
    samplers = [
        LengthSampler(cache, 2, seed=3, window=4),
        LengthSampler(cache, 2, ids=ids[1:], rank=1, world_size=2, drop_last=True),
    ]
    samplers[0].set_epoch(2, start=1)
    options = {"dropout": 0.5, "seed": 1} if "" in cache else {}
    return {
        "version": pickle.loads(pickle.dumps(cache)).version,
        "ids": [len(cache), *ids],
        "lengths": cache.lengths.tolist(),
        "tensors": [digest(cache[id]) for id in ids],
        "info": [cache.info(id) for id in ids],
        "by_prompt": [digest(cache.by_prompt(cache.info(id)["source"])) for id in ids],
        "variants": cache.variants("v" if "v#0" in cache else ids[0]),
        "batch": list(map(digest, cache.batch(ids, **options))),
        "batches": list(map(list, samplers)),
    }
