"""Which pictures and videos to read."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, PrivateAttr

from tensorkiln.core.settings import RowSettings


class MediaSourceSettings(RowSettings):
    media: Annotated[list[Path], Field(min_length=1)]
    """Files, folders, globs, tars, Parquet files, or lists (a table, COCO, kohya's metadata)."""
    media_column: str | None = None
    """The column of pictures, or their ending in a tar. Default: found by its name or type."""
    media_root: Path | None = None
    """The folder in which a list's relative paths start. Default: the list's own."""
    _captioned: bool = PrivateAttr(False)
    _encoding: str | None = PrivateAttr(None)

    @property
    def captioned(self) -> bool:
        """Whether the same paths are read for captions too, by a reader that names what is left."""
        return self._captioned

    @property
    def encoding(self) -> str | None:
        return self._encoding

    def with_captions(self, encoding: str | None) -> Self:
        pictures = self.model_copy()
        pictures._captioned, pictures._encoding = True, encoding
        return pictures
