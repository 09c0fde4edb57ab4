"""The settings that every embedding cache has."""

from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from tensorkiln.core.settings import Settings

StoreDtype = Literal["bfloat16", "float16", "float32"]


class CacheSettings(Settings):
    model: str
    """A hub name or a folder."""
    out: Path
    """The cache folder."""
    revision: str | None = None
    """The hub model's commit, tag or branch. Default: the commit that this cache first saw."""
    shard_size: PositiveInt | None = None
    """Rows in a shard. Default: 500, and more in a very large plan."""
    store_dtype: StoreDtype = "bfloat16"
    """The type of the stored tensors."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the model runs."""
    compute_dtype: Literal["auto"] | StoreDtype = "auto"
    """The type that the model runs in. Auto: bfloat16 where it is native, else float32."""
    prune: bool = False
    """Remove the ids that the sources no longer have."""
    max_removed: NonNegativeInt | Literal["auto"] | None = None
    """Stop rather than remove more ids. Auto: a quarter of them, and at least 1,000."""
    on_error: Literal["fail", "skip"] = "fail"
    """Whether a bad row stops the run, or is left out and listed."""
    max_skipped: NonNegativeInt = 100
    """The most rows that `skip` may leave out."""
    skip_index: bool = False
    """Write no index.json. For very large caches that are read only through `Cache`."""


# These change how fast a tensor is made, and never what is wanted.
COMPUTE_FIELDS = {
    *("device", "compute_dtype", "token_budget", "patch_budget", "fast_path"),
    *("backend", "tp_size", "sglang_python"),
}
