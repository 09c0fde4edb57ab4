"""A file inside an archive, read in place."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO


@dataclass(frozen=True)
class Member:
    """It opens as a `Path` does."""

    name: str
    """For messages."""
    content: bytes = field(repr=False)

    def open(self, mode: str = "rb") -> BinaryIO:
        return io.BytesIO(self.content)

    def __str__(self) -> str:
        return self.name


Readable = Path | Member
