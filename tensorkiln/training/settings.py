"""The settings of a training set."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from tensorkiln.core.settings import Device, Dtype, RowSettings
from tensorkiln.vision.latents.settings import LatentOptions


class PrepareSettings(LatentOptions, RowSettings):
    compute_fields: ClassVar[set[str]] = {"device", "compute_dtype"}

    pipeline: str
    """A diffusers pipeline, as a hub name or a folder."""
    data: Annotated[list[Path], Field(min_length=1)]
    """Pictures with their captions: folders, globs, archives or lists."""
    out: Path
    """The set's folder."""
    revision: str | None = None
    """The hub pipeline's commit, tag or branch. Default: the commit that this set first saw."""
    features: str | None = None
    """An image encoder whose output each sample gets too."""
    caches: Path | None = None
    """A folder of caches to share with other sets. Default: one within the set."""
    default_caption: str | None = None
    """The caption of each picture that has none, or an empty one. It may be empty."""
    caption_lines: bool = False
    """Each line of a caption is a caption of its own."""
    keep_extensions: bool = False
    """Where a.jpg lies beside a.png, take both, with their extensions in their ids."""
    no_repeats: bool = False
    """Take no repeats from the names of folders such as 10_fox."""
    max_removed: NonNegativeInt | Literal["auto"] | None = "auto"
    """Stop rather than remove more samples. Auto: a quarter, and at least 1,000."""
    prompt_column: list[str] = Field(default_factory=list)
    """The column of captions. By default `prompt`, `caption` or `text`. Several give several."""
    encoding: str | None = None
    """The encoding of files with no byte order mark. By default UTF-8, or else Windows-1252."""
    media_column: str | None = None
    """The column of pictures, or their ending in a tar. Default: found by its name or type."""
    media_root: Path | None = None
    """The folder in which a list's relative paths start. Default: the list's own."""
    max_sequence_length: PositiveInt | None = None
    """As the pipeline's argument of that name. Default: the pipeline's."""
    store_dtype: Literal[Dtype, "int8"] = "bfloat16"
    """The type of the stored tensors."""
    shard_size: PositiveInt | None = None
    """Rows in a shard of each cache. Default: 500, and more in a very large plan."""
    device: Device = "auto"
    """Where the models run."""
    compute_dtype: Literal["auto", Dtype] = "auto"
    """The type that the models run in. Auto keeps an existing cache's. A new cache gets bfloat16
    on a GPU, or on a CPU where it wins."""
