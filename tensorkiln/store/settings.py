"""The settings that every embedding cache has."""

from pathlib import Path
from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from tensorkiln.core.settings import Device, Dtype, RowSettings


class CacheSettings(RowSettings):
    compute_fields: ClassVar[set[str]] = {"device", "compute_dtype"}
    """These change how fast a tensor is made, and never what is wanted."""

    model: str
    """A hub name or a folder."""
    out: Path
    """The cache folder."""
    revision: str | None = None
    """The hub model's commit, tag or branch. Default: the commit that this cache first saw."""
    shard_size: PositiveInt | None = None
    """Rows in a shard. Default: 500, and more in a very large plan."""
    store_dtype: Dtype = "bfloat16"
    """The type of the stored tensors."""
    device: Device = "auto"
    """Where the model runs."""
    compute_dtype: Literal["auto", Dtype] = "auto"
    """The type that the model runs in. Auto: bfloat16 where it is native, else float32."""
    prune: bool = False
    """Remove the ids that the sources no longer have."""
    max_removed: NonNegativeInt | Literal["auto"] | None = None
    """Stop rather than remove more ids. Auto: a quarter, and at least 1,000. Default: no limit."""
    skip_index: bool = False
    """Write no index.json. For very large caches that are read only through `Cache`."""
