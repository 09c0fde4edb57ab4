"""Putting a tensor together from the pieces that the ranks saved."""

import io
import zipfile
from typing import Any

import torch
from torch import Tensor

from tensorkiln.checkpoints.dcp import Chunk, StoredTensor
from tensorkiln.core.errors import InputError


class _ChunkFile(io.RawIOBase):
    """A chunk's bytes as a file of their own, so that `torch.load` needs no copy of them."""

    def __init__(self, chunk: Chunk) -> None:
        self._chunk, self._position = chunk, 0
        self._file = chunk.file.open("rb", buffering=0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._chunk.length)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(0, self._chunk.length - self._position)]
        self._file.seek(self._chunk.offset + self._position)
        done = 0
        while count := self._file.readinto(wanted[done:]):  # one read gives at most 2 GB
            done += count
        self._position += done
        return done

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()


def read_tensor(stored: StoredTensor, dtype: str | None = None) -> Tensor:
    """Casts piece by piece, so it holds the result and one rank's piece."""
    whole = torch.empty(stored.shape, dtype=getattr(torch, dtype or stored.dtype))
    for chunk in stored.chunks:
        box = zip(chunk.corner, chunk.shape, strict=True)
        whole[tuple(slice(start, start + size) for start, size in box)] = _read(stored, chunk)
    return whole


def _read(stored: StoredTensor, chunk: Chunk) -> Tensor:
    with _ChunkFile(chunk) as file:
        try:
            piece = torch.load(file, map_location="cpu", weights_only=True)  # type: ignore[arg-type]
        except (OSError, MemoryError):
            raise
        except Exception as error:  # damaged bytes can raise nearly anything
            raise _damaged(stored, chunk) from error
    expected = (chunk.shape, getattr(torch, stored.dtype))
    if not isinstance(piece, Tensor) or (piece.shape, piece.dtype) != expected:
        raise _damaged(stored, chunk)
    return piece.detach()


def require_intact(stored: StoredTensor) -> None:
    """`torch.save` writes checksums, which `torch.load` does not look at."""
    for chunk in stored.chunks:
        with _ChunkFile(chunk) as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    # A trainer can turn them off, and then they are all zero.
                    summed = any(member.CRC for member in archive.infolist())
                    intact = not summed or archive.testzip() is None
            except (zipfile.BadZipFile, NotImplementedError, ValueError, EOFError):
                intact = False
        if not intact:
            raise _damaged(stored, chunk)


def _damaged(stored: StoredTensor, chunk: Chunk) -> InputError:
    return InputError(
        f"{chunk.file} is damaged: the piece of {stored.key} at byte {chunk.offset:,} is not what "
        "torch.save wrote. Copy the file again, or choose another checkpoint."
    )
