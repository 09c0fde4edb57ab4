"""The settings that every embedding cache has."""

from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveInt

from tensorkiln.core.settings import Device, Dtype, RowSettings


class CacheSettings(RowSettings):
    compute_fields: ClassVar[set[str]] = {"device", "compute_dtype"}
    """These change how fast a tensor is made, and never what is wanted."""
    later_fields: ClassVar[set[str]] = set()
    """Added since the first release. While they are None, stored plans stay fresh."""

    model: str
    """A hub name or a folder."""
    out: Path
    """The cache folder."""
    revision: str | None = None
    """The hub model's commit, tag or branch. Default: the commit that this cache first saw."""
    shard_size: PositiveInt | None = None
    """Rows in a shard. Default: 500, and more in a very large plan."""
    store_dtype: Literal[Dtype, "int8"] = "bfloat16"
    """The type of the stored tensors. int8 is read as bfloat16, and has no index.json."""
    device: Device = "auto"
    """Where the model runs."""
    compute_dtype: Literal["auto", Dtype] = "auto"
    """The type that the model runs in. Auto keeps an existing cache's. A new cache gets bfloat16
    on a GPU, or on a CPU where it wins."""
    prune: bool = False
    """Remove the ids that the sources no longer have."""
    max_removed: NonNegativeInt | Literal["auto"] | None = None
    """Stop rather than remove more ids. Auto: a quarter, and at least 1,000. Default: no limit."""
    skip_index: bool = False
    """Write no index.json. For very large caches that are read only through `Cache`."""

    def up_to(self, cutoff: float | None) -> Self:
        """For sources that are being written. Nothing is pruned: a busy file may hold any id."""
        if cutoff is None:
            return self
        partial = self.model_copy(update={"prune": False, "max_removed": None})
        partial._cutoff = cutoff
        return partial

    def unused_flags(self) -> list[str]:
        """A sentence for each setting that was given and has no effect."""
        given, unused = self.model_fields_set, []
        if "max_skipped" in given and self.on_error != "skip":
            unused.append("--max-skipped is not used: without --on-error skip, nothing is skipped.")
        if "max_removed" in given and self.max_removed is not None and not self.prune:
            unused.append("--max-removed is not used: without --prune, nothing is removed.")
        return unused
